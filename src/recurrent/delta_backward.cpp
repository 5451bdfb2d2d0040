// The delta rule's backward pass. A task is one key head of one sequence. For each of its value
// heads, a sweep forwards finds the state before each chunk, and one backwards the gradients.
#include "base/threads/parallel.h"
#include "recurrent/chunk_gradients.h"

namespace regard {
namespace {

template <class Real>
class DeltaBackward {
 public:
  using Rows = cpu::RealRows<Real>;
  using Span = DeltaCall::Span;

  DeltaBackward(const DeltaCall& call, const DeltaCall::Gradients& gradients,
                const cpu::Kernels<Real>& kernels, int64_t longest, Arena& arena)
      : call_(call),
        gradients_(gradients),
        kernels_(kernels),
        chunk_(call, kernels, arena),
        local_(call, arena),
        states_(take_matrix<Real>(arena,
                                  ceil_div(longest, chunk_tokens) * call.head_dim + cpu::max_lanes,
                                  call.value_dim)),
        d_state_(take_matrix<Real>(arena, call.head_dim, call.value_dim)),
        group_sums_(take_matrix<Real>(arena, call.group() > 1 ? 2 * longest : 0, call.head_dim)) {}

  void run(const Span& span, int64_t head) {
    const int64_t last = round_up(span.length, chunk_tokens) - chunk_tokens;
    if (last >= 0) {
      read_state(chunk_, call_.initial_state.slice(span.sequence, call_.batch), head, states_);
    }
    for (int64_t first = 0; first < last && !Interrupt::poll(); first += chunk_tokens) {
      chunk_.prefetch_inputs(span, head, first + chunk_tokens);
      chunk_.solve(span, head, first, state_at(first), false);
      chunk_.advance(state_at(first), state_at(first + chunk_tokens));
    }
    read_state(chunk_, gradients_.d_final_state.slice(span.sequence, call_.batch), head, d_state_);
    for (int64_t first = last; first >= 0 && !Interrupt::poll(); first -= chunk_tokens) {
      chunk_.prefetch_inputs(span, head, first - chunk_tokens);
      chunk_.prefetch_rows(gradients_.d_out, span, head, first, call_.value_dim);
      chunk_.solve(span, head, first, state_at(first), true);
      read_d_out(span, head, first);
      local_.differentiate(chunk_, state_at(first), d_state_);
      write_own(span, head, first);
      write_shared(span, head, first);
    }
    store(d_state_, call_.head_dim, gradients_.initial_state.slice(span.sequence, call_.batch),
          head, 0, call_.value_dim);
  }

 private:
  Rows state_at(int64_t first) const { return states_.from(first / chunk_tokens * call_.head_dim); }

  void store(Rows rows, int count, const OutputSlice& to, int64_t head, int64_t first,
             int width) const {
    if (to) kernels_.store_rows(rows.data, {0, count}, 1, false, to.run(head, first, width));
  }

  void read_d_out(const Span& span, int64_t head, int64_t first) {
    const InputSlice d_out = call_.rows(gradients_.d_out, span);
    for (int i = 0; i < chunk_.count; ++i) {
      Real* row = local_.d_reads[i];
      kernels_.load_row(d_out.at(head, first + i), d_out.format(call_.value_dim), row);
      kernels_.matrices.combine(row, static_cast<Real>(call_.scale), row, 0, nullptr,
                                call_.value_dim);
    }
  }

  void write_own(const Span& span, int64_t head, int64_t first) const {
    const int count = chunk_.count;
    store(local_.d_reads.from(count), count, call_.rows(gradients_.v, span), head, first,
          call_.value_dim);
    const OutputSlice g = call_.rows(gradients_.g, span);
    const OutputSlice beta = call_.rows(gradients_.beta, span);
    for (int i = 0; i < count; ++i) {
      if (g) write_real(g.at(head, first + i), g.dtype, local_.d_g[i]);
      if (beta) write_real(beta.at(head, first + i), beta.dtype, local_.d_beta[i]);
    }
  }

  /// The heads of a group sum their gradients of q and k, and the last one writes them.
  void write_shared(const Span& span, int64_t head, int64_t first) const {
    const cpu::MatrixKernels<Real>& matrices = kernels_.matrices;
    const int count = chunk_.count;
    const int width = call_.head_dim;
    const int64_t member = head % call_.group();
    const bool last = member + 1 == call_.group();
    for (int row = 0; row < 2 * count; ++row) {
      Real* gradient = local_.d_inputs[row];
      if (call_.group() > 1) {
        Real* sum = group_sums_[2 * first + row];
        matrices.combine(last ? gradient : sum, 1, gradient, 1, member > 0 ? sum : nullptr, width);
      }
      if (!last || !call_.normalize) continue;
      const Real factor = chunk_.normalisers[row];
      const Real along = matrices.dot(gradient, chunk_.inputs[row], width);
      matrices.combine(gradient, factor, gradient, -factor * along, chunk_.inputs[row], width);
    }
    if (!last) return;
    const int64_t key_head = head / call_.group();
    store(local_.d_inputs, count, call_.rows(gradients_.q, span), key_head, first, width);
    store(local_.d_inputs.from(count), count, call_.rows(gradients_.k, span), key_head, first,
          width);
  }

  const DeltaCall& call_;
  const DeltaCall::Gradients& gradients_;
  const cpu::Kernels<Real>& kernels_;
  Chunk<Real> chunk_;
  ChunkGradients<Real> local_;
  Rows states_;
  Rows d_state_;
  Rows group_sums_;
};

template <class Real>
void delta_backward_in(const DeltaCall& call, const DeltaCall::Gradients& gradients,
                       Executor& executor) {
  const cpu::Kernels<Real>& kernels = cpu::active_kernels<Real>();
  const int64_t tasks = call.batch[0] * call.key_heads;
  const int64_t longest = call.longest();
  const auto workers = static_cast<int>(
      std::clamp<int64_t>(tasks, 1, workers_for(executor, 3 * delta_operations(call))));
  const Scratch scratch = unshared_scratch(workers, [&](Arena& arena) {
    return DeltaBackward<Real>(call, gradients, kernels, longest, arena);
  });
  run_workers(executor, workers, tasks, [&](TaskQueue& queue, int number) {
    DeltaBackward<Real> worker = scratch.worker(number);
    while (const std::optional<int64_t> task = queue.claim()) {
      for (int64_t member = 0; member < call.group(); ++member) {
        worker.run(call.span(*task / call.key_heads),
                   *task % call.key_heads * call.group() + member);
      }
    }
  });
}

}  // namespace

void delta_backward(const DeltaCall& call, const DeltaCall::Gradients& gradients,
                    Executor& executor) {
  if (call.dtype == DType::float64) {
    delta_backward_in<double>(call, gradients, executor);
  } else {
    delta_backward_in<float>(call, gradients, executor);
  }
  clear_uncovered(call, gradients.q, call.key_heads, call.head_dim);
  clear_uncovered(call, gradients.k, call.key_heads, call.head_dim);
  clear_uncovered(call, gradients.v, call.heads, call.value_dim);
  clear_uncovered(call, gradients.g, call.heads, 1);
  clear_uncovered(call, gradients.beta, call.heads, 1);
}

}  // namespace regard
