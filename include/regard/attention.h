// Attention. docs/attention.md defines what each option means.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "regard/block_mask.h"
#include "regard/executor.h"
#include "regard/export.h"
#include "regard/view.h"

namespace regard {

/// What a tolerance saved. Calls add to it.
struct SkipReport {
  std::int64_t tiles = 0;
  std::int64_t skipped = 0;
  /// No row lost more of its weight than this. It is at most the tolerance.
  double bound = 0;
};

/// `int8` lets a call round its operands to 8 bits, where that is faster.
enum class Precision : std::uint8_t { exact, int8 };

/// Set these by name, as in `{.causal = true}`: later releases may add fields between them.
struct AttentionOptions {
  /// Multiplies q·k. The default is 1/√D.
  std::optional<double> scale{};
  /// A query sees no key after its own position.
  bool causal = false;
  Window window{};
  /// Query i stands at position i + query_offset: one integer, or one for each sequence.
  /// The default is Lk - Lq.
  std::variant<std::monostate, std::int64_t, ConstView> query_offset{};
  /// One integer for each sequence: the keys from there on are hidden.
  std::optional<ConstView> key_lengths{};
  /// Boolean, broadcast to (..., H, Lq, Lk). True keeps a key.
  std::optional<ConstView> mask{};
  /// A sparse pattern. Packed and paged calls take none.
  std::optional<BlockMask> blocks{};
  /// Added to the scores, broadcast to (..., H, Lq, Lk). -inf hides a key.
  std::optional<ConstView> bias{};
  /// Limits scores to softcap · tanh(s / softcap), before the bias.
  std::optional<double> softcap{};
  /// Broadcast to (..., H). Subtracts slope · |position - key index|.
  std::optional<ConstView> alibi_slopes{};
  /// Broadcast to (..., H, 2R + 1). Adds entry R + clamp(key index - position, -R, R).
  std::optional<ConstView> relative_bias{};
  /// Broadcast to (..., H). A logit that joins the softmax denominator only.
  std::optional<ConstView> sinks{};
  /// The probability that a weight is cleared. The others are divided by 1 - dropout.
  double dropout = 0;
  /// Dropout needs one. The same seed clears the same weights, on any CPU.
  std::optional<std::uint64_t> seed{};
  /// Below 1. Lets the call leave out keys that have at most this much of a row's weight in all, so
  /// the output moves by at most tolerance · max|v|. It rules out dropout and gradients.
  double tolerance = 0;
  /// `Precision::int8` rules out gradients.
  Precision precision = Precision::exact;

  /// Only one call at a time may use it.
  SkipReport* report = nullptr;
  /// Receives each row's log-sum-exp. Its shape is out's without the last axis, and its type is
  /// float32, or float64 for float64 inputs.
  std::optional<View> lse{};
  /// Like `lse` with a last axis of 2: each row's largest score m, and its sum of exp(s - m).
  std::optional<View> state{};

  /// Null stands for `default_executor()`.
  Executor* executor = nullptr;
};

/// q (..., H, Lq, D), k (..., Hkv, Lk, D), v (..., Hkv, Lk, Dv) -> out (..., H, Lq, Dv).
/// Leading axes broadcast. Outputs must not overlap the inputs or each other.
/// Throws std::invalid_argument, before writing anything, if an argument is wrong.
REGARD_API void attention(const ConstView& q, const ConstView& k, const ConstView& v,
                          const View& out, const AttentionOptions& options = {});

/// Attention within each of B packed sequences: q (Tq, H, D), k (Tk, Hkv, D), v (Tk, Hkv, Dv) ->
/// out (Tq, H, Dv). Sequence b has rows offsets[b] up to offsets[b + 1]; rows of `out` past the
/// last offset become 0. It takes no `mask`, `bias` or `key_lengths`.
REGARD_API void attention_varlen(const ConstView& q, const ConstView& k, const ConstView& v,
                                 const ConstView& q_offsets, const ConstView& k_offsets,
                                 const View& out, const AttentionOptions& options = {});

/// Keys and values in pages that you own.
struct KeyPages {
  ConstView k;  ///< (pages, Hkv, page size, D)
  ConstView v;  ///< (pages, Hkv, page size, Dv)
  /// Integers (B, any width): each sequence's pages in order. Those past its length are not read.
  ConstView table;
  ConstView lengths;  ///< Integers (B,): each sequence's keys.
};

/// q (B, H, Lq, D) -> out (B, H, Lq, Dv), where each sequence has its own length. Under a q of
/// float32, bfloat16 or float16 the pages may have any of those types. It takes no `mask`, `bias`
/// or `key_lengths`.
REGARD_API void attention_paged(const ConstView& q, const KeyPages& pages, const View& out,
                                const AttentionOptions& options = {});

/// The same for packed queries, as in `attention_varlen`: q (Tq, H, D) -> out (Tq, H, Dv).
REGARD_API void attention_paged_varlen(const ConstView& q, const KeyPages& pages,
                                       const ConstView& q_offsets, const View& out,
                                       const AttentionOptions& options = {});

/// Attention with the scores Σ_d w[d] · tanh(q[d] + k[d]). `w` is (D,), or broadcasts to
/// (..., H, D). It takes no `scale`.
REGARD_API void additive_attention(const ConstView& q, const ConstView& k, const ConstView& v,
                                   const ConstView& w, const View& out,
                                   const AttentionOptions& options = {});

}  // namespace regard
