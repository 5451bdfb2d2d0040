// The delta rule's forward pass. A task is one head of one sequence.
#include "base/threads/parallel.h"
#include "recurrent/chunk.h"

namespace regard {
namespace {

template <class Real>
class DeltaForward {
 public:
  using Rows = cpu::RealRows<Real>;

  DeltaForward(const DeltaCall& call, const cpu::Kernels<Real>& kernels, Arena& arena)
      : call_(call),
        chunk_(call, kernels, arena),
        own_(take_matrix<Real>(arena, call.head_dim, call.value_dim)) {}

  /// The first chunk reads the caller's state where it lies, and the last one writes there. So a
  /// step of decoding copies nothing.
  void run(const DeltaCall::Results& results, const DeltaCall::Span& span, int64_t head) {
    const InputSlice initial = call_.initial_state.slice(span.sequence, call_.batch);
    const OutputSlice final = results.final_state.slice(span.sequence, call_.batch);
    Rows state = span.length > 0 ? in_place_or_own(initial, head) : own_;
    if (state.data == own_.data) read_state(chunk_, initial, head, own_);
    for (int64_t first = 0; first < span.length && !Interrupt::poll(); first += chunk_tokens) {
      chunk_.prefetch_inputs(span, head, first + chunk_tokens);
      chunk_.prefetch_rows(results.out, span, head, first, call_.value_dim);
      chunk_.solve(span, head, first, state, true);
      chunk_.read_out();
      const bool last = first + chunk_.count == span.length;
      const Rows next = last ? in_place_or_own(final, head) : own_;
      if (final || !last) chunk_.advance(state, next);
      state = next;
      chunk_.kernels.store_rows(chunk_.reads.data, {0, chunk_.count},
                                static_cast<Real>(call_.scale), false,
                                call_.rows(results.out, span).run(head, first, call_.value_dim));
    }
    if (final && state.data == own_.data) {
      chunk_.kernels.store_rows(own_.data, {0, call_.head_dim}, 1, false,
                                final.run(head, 0, call_.value_dim));
    }
  }

 private:
  template <class Byte>
  Rows in_place_or_own(const Slice<Byte>& state, int64_t head) const {
    constexpr int64_t size = sizeof(Real);
    if (!state || state.dtype != sum_type(call_.dtype) || state.column_stride != size ||
        call_.value_dim % chunk_.kernels.lanes != 0 ||
        reinterpret_cast<std::uintptr_t>(state.data) % size != 0) {
      return own_;
    }
    return {reinterpret_cast<Real*>(const_cast<std::byte*>(state.at(head))),
            state.row_stride / size};
  }

  const DeltaCall& call_;
  Chunk<Real> chunk_;
  Rows own_;
};

template <class Real>
void delta_forward_in(const DeltaCall& call, const DeltaCall::Results& results,
                      Executor& executor) {
  const cpu::Kernels<Real>& kernels = cpu::active_kernels<Real>();
  const int64_t tasks = call.batch[0] * call.heads;
  const auto workers = static_cast<int>(
      std::clamp<int64_t>(tasks, 1, workers_for(executor, delta_operations(call))));
  const Scratch scratch = unshared_scratch(
      workers, [&](Arena& arena) { return DeltaForward<Real>(call, kernels, arena); });
  run_workers(executor, workers, tasks, [&](TaskQueue& queue, int number) {
    DeltaForward<Real> worker = scratch.worker(number);
    while (const std::optional<int64_t> task = queue.claim()) {
      worker.run(results, call.span(*task / call.heads), *task % call.heads);
    }
  });
}

}  // namespace

void delta_forward(const DeltaCall& call, const DeltaCall::Results& results, Executor& executor) {
  if (call.dtype == DType::float64) {
    delta_forward_in<double>(call, results, executor);
  } else {
    delta_forward_in<float>(call, results, executor);
  }
  clear_uncovered(call, results.out, call.heads, call.value_dim);
}

}  // namespace regard
