// The options of attention, each declared once. The checks, the scorer and both ways from Python
// walk these lists.
#pragma once

#include <tuple>

#include "attention/operand.h"
#include "attention/tile/relative_bias.h"
#include "cpu/tile_kernels.h"
#include "regard/attention.h"

namespace regard {

struct OptionRules {
  /// Python may pass it straight on for plain tensors: it needs nothing more from that side.
  bool direct = false;
  /// Packed and paged batches refuse it.
  bool dense_only = false;
  /// Its effect depends on where the queries stand.
  bool positional = false;
  /// The kernels in src/cuda have it. Otherwise a GPU refuses it.
  bool on_gpu = false;
};

template <class Value>
struct Option {
  std::string_view name;
  Value AttentionOptions::* member;
  OptionRules rules{};
};

template <class Value>
Option(const char*, Value AttentionOptions::*, OptionRules = {}) -> Option<Value>;

inline constexpr std::tuple option_table{
    Option{"scale", &AttentionOptions::scale, {.direct = true, .on_gpu = true}},
    Option{
        "causal", &AttentionOptions::causal, {.direct = true, .positional = true, .on_gpu = true}},
    Option{
        "window", &AttentionOptions::window, {.direct = true, .positional = true, .on_gpu = true}},
    Option{"query_offset", &AttentionOptions::query_offset, {.direct = true, .on_gpu = true}},
    Option{"key_lengths", &AttentionOptions::key_lengths, {.dense_only = true, .on_gpu = true}},
    Option{"mask", &AttentionOptions::mask, {.direct = true, .dense_only = true, .on_gpu = true}},
    Option{"blocks", &AttentionOptions::blocks, {.dense_only = true, .on_gpu = true}},
    Option{"bias", &AttentionOptions::bias, {.direct = true, .dense_only = true, .on_gpu = true}},
    Option{"softcap", &AttentionOptions::softcap, {.on_gpu = true}},
    Option{"alibi_slopes", &AttentionOptions::alibi_slopes, {.positional = true, .on_gpu = true}},
    Option{"relative_bias", &AttentionOptions::relative_bias, {.positional = true, .on_gpu = true}},
    Option{"sinks", &AttentionOptions::sinks, {.on_gpu = true}},
    Option{"dropout", &AttentionOptions::dropout, {.on_gpu = true}},
    Option{"seed", &AttentionOptions::seed, {.on_gpu = true}},
    Option{"tolerance", &AttentionOptions::tolerance},
    Option{"precision", &AttentionOptions::precision, {.direct = true, .on_gpu = true}},
    Option{"report", &AttentionOptions::report}};

template <class Visit>
void for_each_option(const Visit& visit) {
  std::apply([&](const auto&... option) { (visit(option), ...); }, option_table);
}

/// A score term is an option that adds something to the scores. Its
/// constructor checks it, with the members of `Call`. `add` gets the strip's place: see `Scorer`.
class Alibi {
 public:
  Alibi() = default;
  Alibi(const auto& call, const AttentionOptions& options)
      : slopes_(call.per_head("alibi_slopes", options.alibi_slopes)) {}

  explicit operator bool() const { return bool{slopes_}; }
  const Input& slopes() const { return slopes_; }

  template <class Real>
  void add(const cpu::Kernels<Real>& kernels, const auto& place,
           const cpu::ScoreTile<Real>& scores) const {
    const InputSlice own = place.slice(slopes_);
    Real slopes[cpu::max_strip_rows] = {};
    Real positions[cpu::max_strip_rows] = {};
    place.for_each_row([&](int lane, int64_t head, int64_t position) {
      slopes[lane] = own.real<Real>(head);
      positions[lane] = static_cast<Real>(position);
    });
    kernels.passes.add_alibi(scores, slopes, positions);
  }

  /// Calls `add(head, gradient)` with each row's sum over the tile.
  template <class Real>
  static void differentiate(const cpu::Kernels<Real>& kernels, const auto& place,
                            const cpu::ScoreTile<Real>& d_scores, const auto& add) {
    Real sums[cpu::max_strip_rows] = {};
    Real positions[cpu::max_strip_rows] = {};
    place.for_each_row([&](int lane, int64_t /*head*/, int64_t position) {
      positions[lane] = static_cast<Real>(position);
    });
    kernels.passes.sum_alibi(d_scores, positions, sums);
    place.for_each_row(
        [&](int lane, int64_t head, int64_t /*position*/) { add(head, sums[lane]); });
  }

 private:
  Input slopes_;
};

/// In the order in which they are added, after the softcap and before the bias.
using ScoreTerms = std::tuple<Alibi, RelativeBias>;

namespace detail {

struct AnyValue {
  template <class Value>
  operator Value() const;
};

template <class Struct, class... Values>
consteval std::size_t field_count() {
  if constexpr (requires { Struct{Values{}..., AnyValue{}}; }) {
    return field_count<Struct, Values..., AnyValue>();
  } else {
    return sizeof...(Values);
  }
}

// The other three are `lse`, `state` and `executor`.
static_assert(field_count<AttentionOptions>() == std::tuple_size_v<decltype(option_table)> + 3,
              "each option needs a row in option_table");

}  // namespace detail

}  // namespace regard
