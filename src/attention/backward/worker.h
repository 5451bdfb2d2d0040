// The backward pass of one block of queries. It walks the tiles as the forward pass does, and for
// each one makes five products:
//
//   S = Q·Kᵀ     dP = dO·Vᵀ     and with P = exp(S - max) / sum and dS = P ∘ (dP - dO·O),
//   dQ += dS·K   dK += dSᵀ·Q    dV += Pᵀ·dO
//
// dQ belongs to the block. dK, dV and the bias's gradient are shared, and added to in turn.
#pragma once

#include <algorithm>

#include "attention/backward/curvature.h"
#include "attention/backward/key_sums.h"
#include "attention/backward/query_products.h"
#include "attention/backward/relative_sums.h"
#include "attention/backward/shared.h"
#include "attention/softmax_state.h"
#include "attention/tile/lookahead.h"
#include "attention/tile/operands.h"
#include "attention/tile/scorer.h"

namespace regard {

template <class Real>
class BackwardWorker {
 public:
  BackwardWorker(const BackwardShared<Real>& shared, int strips, Arena& arena)
      : shared_(shared),
        problem_(shared.problem),
        kernels_(shared.kernels),
        scorer_(problem_, kernels_, shared.classifier, arena),
        lookahead_(shared.classifier),
        d_keys_product_(kernels_, strips, problem_.head_dim, arena),
        d_values_product_(kernels_, strips, problem_.value_dim, arena),
        values_(take_packed<Real>(arena, packed_size(problem_.value_dim))),
        keys_(kernels_, problem_.head_dim, arena),
        d_keys_(arena.take<Real>(packed_size(problem_.head_dim))),
        d_values_(arena.take<Real>(packed_size(problem_.value_dim))),
        relative_sums_(problem_, shared.d_relative_bias, arena),
        table_sums_(shared.d_tables, arena),
        capped_(arena.take<Real>(tile_size(kernels_))),
        outs_(arena.take<Real>(strip_size(problem_.value_dim, kernels_.strip_rows))) {
    const int lanes = kernels_.strip_rows;
    const auto per_lane = [&] { return arena.take<Real>(lanes); };
    for (StripMemory& strip : std::span(strips_, strips)) {
      strip = {.queries = scorer_.take_queries(arena),
               .d_queries = arena.take<Real>(scorer_.queries_size()),
               .d_outs = take_packed<Real>(arena, strip_size(problem_.value_dim, lanes)),
               .d_bias = arena.take<Real>(shared.d_bias ? tile_size(kernels_) : 0),
               .terms = {.max = per_lane(),
                         .sum = per_lane(),
                         .sink = per_lane(),
                         .delta = per_lane(),
                         .d_lse = per_lane()}};
    }
    if (const Direction* direction = shared.differentials.direction) {
      curvature_.emplace(problem_, *direction, kernels_, strips, arena);
    }
  }

  void run(const QueryBlock& block, const QueryBlock* next) {
    const SequenceDifferentials own(problem_, shared_.differentials, block.sequence);
    const SequenceDifferentials coming(problem_, shared_.differentials,
                                       (next != nullptr ? *next : block).sequence);
    Task task{.block = block,
              .next = next,
              .own = own,
              .coming = coming,
              .key_sums = {problem_, kernels_, shared_.slots, block, own}};
    if (shared_.d_relative_bias) relative_sums_.begin(block);
    if (curvature_) curvature_->begin_block(block);
    if (!shared_.joins_heads()) oldest_ = std::max(oldest_, block.task - block.rank);

    TileWalk walk(shared_.classifier, block);
    pass(task, walk.rest().begin);
    for (int index = 0; index < block.count; ++index) start(task, index);
    while (walk.advance()) {
      visit(task, walk);
      pass(task, walk.rest().begin);
    }
    if (bias_per_row()) add_row_bias_gradient(block);
    if (shared_.d_relative_bias || shared_.d_tables) wait_for_earlier(block);
    if (shared_.d_relative_bias) relative_sums_.finish(block);
    table_sums_.flush();
    pass(task, Turns::all_keys);
    for (int index = 0; index < block.count; ++index) finish(task, index);
    if (task.key_sums.must_round()) {
      wait_for_earlier(block);
      task.key_sums.round();
    }
  }

 private:
  using ScoreTile = cpu::ScoreTile<Real>;

  struct Task {
    const QueryBlock& block;
    const QueryBlock* next;
    const SequenceDifferentials& own;
    const SequenceDifferentials& coming;  // Of `next`, if there is one.
    KeySums<Real> key_sums;
  };

  struct StripMemory {
    cpu::Packed* queries;
    Real* d_queries;  // Packed rows. For additive scores, a strip and then the gradient of w.
    cpu::Packed* d_outs;
    Real* d_bias;  // [lane][key of the tile]
    cpu::RowTerms<Real> terms;
  };

  bool additive() const { return bool{problem_.w}; }

  /// Whether the bias broadcasts over the keys: see `add_row_bias_gradient`.
  bool bias_per_row() const {
    return shared_.d_bias && problem_.key_len > 0 &&
           shared_.d_bias.sums().first().column_stride == 0;
  }

  void wait_for_earlier(const QueryBlock& block) {
    shared_.turns.wait(oldest_, block.task, Turns::all_keys);
  }

  void pass(Task& task, int64_t key) const {
    task.key_sums.skip_to(key);
    shared_.turns.pass(task.block.task, key);
  }

  void start(const Task& task, int index) {
    const Strip& strip = task.block.strips[index];
    const StripMemory& memory = strips_[index];
    const auto d_outs = strip.rows_in(task.own.d_out, problem_.value_dim);
    scorer_.pack_queries(task.block, strip, memory.queries);
    std::fill_n(memory.d_queries, scorer_.queries_size(), 0);
    // A query that sees no key may hold NaN, which its weights of 0 would not hide.
    if (task.own.d_k && !additive()) {
      d_keys_product_.set_rows(index, strip.rows_in(task.block.sequence.q, problem_.head_dim),
                               true);
    }

    Real* const d_out_strip = cpu::units_of<Real>(memory.d_outs);
    kernels_.load_strip(d_outs, 1, d_out_strip);
    kernels_.load_strip(strip.rows_in(task.own.out, problem_.value_dim), 1, outs_);
    kernels_.dot_strips(d_out_strip, outs_, problem_.value_dim, strip.vectors, memory.terms.delta);
    if (curvature_) curvature_->start(strip, index, d_out_strip);
    if (*kernels_.products.packs_to != real_format<Real>) {
      kernels_.products.pack_queries(d_outs, 1, memory.d_outs);
    }
    read_row_terms(task, index);
    if (task.own.d_v) {
      d_values_product_.set_rows(index, d_outs, !must_spread_nan(strip, memory.terms));
    }
  }

  /// NaN or Inf in dO, which shows in dO·O, belongs in dV only if its row sees a key.
  static bool must_spread_nan(const Strip& strip, const cpu::RowTerms<Real>& terms) {
    bool any = false;
    for (int lane = 0; lane < strip.rows; ++lane) {
      any |= terms.sum[lane] != terms.sink[lane] && !std::isfinite(terms.delta[lane]);
    }
    return any;
  }

  void read_row_terms(const Task& task, int index) const {
    const Strip& strip = task.block.strips[index];
    const cpu::RowTerms<Real>& terms = strips_[index].terms;
    for (Real* term : {terms.max, terms.sum, terms.sink, terms.d_lse}) {
      std::fill_n(term, kernels_.strip_rows, 0);
    }
    const InputSlice& sinks = task.block.sequence.sinks;
    const InputSlice states = task.own.state;
    strip.for_each_row([=](int lane, int64_t head, int64_t query) {
      const auto state =
          SoftmaxState<Real>::read_from(states.at(head, query), states.column_stride);
      terms.max[lane] = state.max;
      terms.sum[lane] = state.sum;
    });
    if (!task.own.d_lse && !sinks) return;
    strip.for_each_row([&](int lane, int64_t head, int64_t query) {
      if (task.own.d_lse) terms.d_lse[lane] = read<Real>(task.own.d_lse.at(head, query));
      if (!sinks) return;
      const Real sink =
          SoftmaxState<Real>::of_one(sinks.real<Real>(head)).share_of(terms.max[lane]);
      terms.sink[lane] = sink;
      if (!shared_.d_sinks || sink == 0) return;
      // A row that sees no key has an output of 0, whatever its dO holds.
      const bool alone = sink == terms.sum[lane] && !std::isfinite(terms.delta[lane]);
      double factor = terms.d_lse[lane] - (alone ? 0 : terms.delta[lane]);
      if (curvature_) factor = curvature_->sink_factor(index, lane, head, factor);
      *shared_.d_sinks.part(task.block, head) += double{sink} / terms.sum[lane] * factor;
    });
  }

  void visit(Task& task, const TileWalk& walk) {
    const QueryBlock& block = task.block;
    lookahead_.begin_tile(block, task.next, walk);
    begin_tile(task, walk.first_key, walk.needed);
    for (int index = 0; index < block.count; ++index) {
      if (!walk.classes[index].keys.empty()) visit_strip(task, index, walk.classes[index]);
    }
    add_key_gradients(task, walk);
    if (shared_.d_bias && !bias_per_row()) add_bias_gradient(block, walk.first_key, walk.classes);
  }

  /// If it is this task's turn already, the products add straight to dK and dV. Otherwise they run
  /// while it waits.
  void add_key_gradients(Task& task, const TileWalk& walk) {
    const int64_t end = walk.first_key + cpu::tile_keys;
    const bool is_turn = !curvature_ && shared_.turns.is_turn(oldest_, task.block.task, end);
    // Returns whether the result was left in `packed`.
    const auto multiply = [&](Side side, const QueryProduct<Real>& product, Real* packed) {
      const auto sums = is_turn ? task.key_sums.target(side, walk.first_key) : std::nullopt;
      product.multiply(task.block, walk, sums.value_or(product.packed_target(packed)),
                       lookahead_.queue());
      return !sums;
    };
    const bool keys_left =
        task.own.d_k && (additive() || multiply(Side::keys, d_keys_product_, d_keys_));
    if (keys_left && curvature_) {
      curvature_->add_to_keys(task.block, walk, d_keys_, lookahead_.queue());
    }
    const bool values_left = task.own.d_v && multiply(Side::values, d_values_product_, d_values_);
    shared_.turns.wait(oldest_, task.block.task, end);
    if (keys_left) task.key_sums.add(Side::keys, walk.first_key, walk.needed, d_keys_);
    if (values_left) task.key_sums.add(Side::values, walk.first_key, walk.needed, d_values_);
  }

  void begin_tile(Task& task, int64_t first_key, cpu::KeySpan needed) {
    const QueryBlock& block = task.block;
    task.key_sums.begin_tile(first_key, needed);
    for (const Side side : both_sides) {
      const cpu::MutableRowRun sums = task.key_sums.rows(side, first_key);
      if (sums.data != nullptr) lookahead_.add({sums.data, sums.row_stride, sums.format}, needed);
    }
    scorer_.begin_tile(block, first_key, needed);
    if (curvature_) curvature_->begin_tile(block, first_key, needed);
    // The values take the keys' part in dP, and the keys the values' part in dQ.
    value_panel_ =
        key_panel(kernels_.products, block.sequence.v, block.kv_head(), first_key, needed, values_);
    if (additive()) {
      std::fill_n(d_keys_, packed_size(problem_.head_dim), 0);
    } else {
      keys_.begin_tile(block.sequence.k, block.kv_head(), first_key, needed);
    }
  }

  void visit_strip(const Task& task, int index, const TileClass& tile_class) {
    const Strip& strip = task.block.strips[index];
    const StripMemory& memory = strips_[index];
    const ScoreTile scores = tile_class.tile(strip, d_values_product_.tile(index));
    const ScoreTile d_scores = tile_class.tile(strip, d_keys_product_.tile(index));
    cpu::PrefetchQueue& prefetch = plan_prefetches(task, index);

    scorer_.score(memory.queries, scores, prefetch);
    if (problem_.softcap) std::copy_n(scores.data, tile_size(kernels_), capped_);
    scorer_.adjust(strip, tile_class, scores);
    kernels_.products.score(memory.d_outs, value_panel_, 1, d_scores, prefetch);
    scorer_.draw(strip, scores);
    scorer_.drop(d_scores);
    kernels_.differentiate(scores, d_scores.data, memory.terms);
    if (curvature_) {
      curvature_->move(scorer_, strip, index, memory.d_outs, scores, d_scores.data, capped_,
                       prefetch);
    }
    scorer_.drop(scores);

    differentiate_options(task.block, index, d_scores);
    if (curvature_) {
      curvature_->finish_strip(strip, index, tile_class, d_scores.data, capped_, memory.d_queries,
                               prefetch);
    }
    if (additive()) {
      kernels_.additive_gradients(scorer_.additive_inputs(memory.queries), d_scores,
                                  {.queries = memory.d_queries,
                                   .w = memory.d_queries + scorer_.w_offset(),
                                   .keys = d_keys_,
                                   .head_dim = problem_.head_dim});
    } else if (task.own.d_q) {
      kernels_.products.accumulate(d_scores, keys_.rows_for(tile_class).panel,
                                   cpu::ones<Real>.data(), memory.d_queries, prefetch);
    }
  }

  /// Takes dS back through the options that change scores, in the reverse of their order.
  void differentiate_options(const QueryBlock& block, int index, const ScoreTile& d_scores) {
    const Strip& strip = block.strips[index];
    // Transposed now, so that little is left to do once it is this task's turn.
    if (shared_.d_bias && !bias_per_row()) {
      to_rows(kernels_, d_scores.data, {strips_[index].d_bias, d_scores.keys, d_scores.rows});
    }
    if (shared_.d_relative_bias) relative_sums_.add(kernels_, scorer_.place_of(strip), d_scores);
    if (shared_.d_alibi_slopes) {
      Alibi::differentiate(
          kernels_, scorer_.place_of(strip), d_scores,
          [&](int64_t head, Real sum) { *shared_.d_alibi_slopes.part(block, head) += sum; });
    }
    if (problem_.program != nullptr) {
      scorer_.differentiate_program(strip, d_scores, [&](int table, int64_t offset, Real gradient) {
        table_sums_.add(table, offset, gradient, [&] { wait_for_earlier(block); });
      });
    }
    if (problem_.softcap) {
      kernels_.softcap_gradient(d_scores, capped_, static_cast<Real>(*problem_.softcap));
    }
  }

  /// At a strip's last tile, also its dQ and the inputs of the strip that will take its place.
  cpu::PrefetchQueue& plan_prefetches(const Task& task, int index) {
    if (lookahead_.begin_strip(task.block, index)) {
      lookahead_.add(task.block.strips[index], task.own.d_q, problem_.head_dim);
      if (task.next != nullptr && index < task.next->count) {
        const Strip& strip = task.next->strips[index];
        lookahead_.add(strip, task.next->sequence.q, problem_.head_dim);
        lookahead_.add(strip, task.coming.d_out, problem_.value_dim);
        lookahead_.add(strip, task.coming.out, problem_.value_dim);
      }
    }
    return lookahead_.queue();
  }

  void add_bias_gradient(const QueryBlock& block, int64_t first_key,
                         const TileClass* classes) const {
    const OutputSlice sums = shared_.d_bias.sums().slice(block.sequence.index, problem_.batch);
    for (int index = 0; index < block.count; ++index) {
      const cpu::KeySpan keys = classes[index].keys;
      if (keys.empty()) continue;
      block.strips[index].for_each_row([&](int lane, int64_t head, int64_t query) {
        BroadcastSum::add(sums, sums.at(head, query, first_key + keys.begin),
                          strips_[index].d_bias + lane * cpu::tile_keys + keys.begin, keys.size());
      });
    }
  }

  /// Raising all of a row's scores alike changes only its log-sum-exp, and its sink's share.
  /// Summing dS over the keys would give the same, and the rounding errors of all its terms
  /// besides.
  void add_row_bias_gradient(const QueryBlock& block) {
    wait_for_earlier(block);
    const OutputSlice sums = shared_.d_bias.sums().slice(block.sequence.index, problem_.batch);
    for (int index = 0; index < block.count; ++index) {
      block.strips[index].for_each_row([&](int lane, int64_t head, int64_t query) {
        const cpu::RowTerms<Real>& terms = strips_[index].terms;
        if (terms.sum[lane] == terms.sink[lane]) return;  // The row sees no key.
        const double sink = double{terms.sink[lane]} / terms.sum[lane];
        const double gradient =
            curvature_ ? -sink * curvature_->sink_factor(index, lane, head,
                                                         terms.d_lse[lane] - terms.delta[lane])
                       : sink * terms.delta[lane] + (1 - sink) * terms.d_lse[lane];
        BroadcastSum::add(sums, sums.at(head, query), &gradient, 1);
      });
    }
  }

  void finish(const Task& task, int index) const {
    const Strip& strip = task.block.strips[index];
    if (task.own.d_q) {
      const auto d_q = strip.rows_in(task.own.d_q, problem_.head_dim);
      Real scales[cpu::max_strip_rows];
      std::fill_n(scales, cpu::max_strip_rows, scorer_.scale());
      additive() ? kernels_.store_strip(strips_[index].d_queries, d_q)
                 : kernels_.store_scaled(strips_[index].d_queries, scales, d_q);
    }
    if (!shared_.d_w) return;
    const Real* d_w = strips_[index].d_queries + scorer_.w_offset();
    strip.for_each_row([&](int lane, int64_t head, int64_t /*query*/) {
      double* part = shared_.d_w.part(task.block, head);
      for (int d = 0; d < problem_.head_dim; ++d) part[d] += d_w[d * kernels_.strip_rows + lane];
    });
  }

  const BackwardShared<Real>& shared_;
  const Problem& problem_;
  const cpu::TileKernels<Real>& kernels_;
  Scorer<Real> scorer_;
  Lookahead lookahead_;
  QueryProduct<Real> d_keys_product_;
  QueryProduct<Real> d_values_product_;
  cpu::Packed* values_;
  cpu::KeyPanel value_panel_{};
  ValueTile<Real> keys_;
  Real* d_keys_;  // Of the tile, packed.
  Real* d_values_;
  RelativeSums relative_sums_;
  TableSums table_sums_;
  std::optional<Curvature<Real>> curvature_;
  Real* capped_;
  Real* outs_;
  StripMemory strips_[max_block_strips]{};
  int64_t oldest_ = 0;  // No task before this one can still be in this worker's way.
};

}  // namespace regard
