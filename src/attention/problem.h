// A call whose arguments have been checked, in one form for dense and packed batches.
#pragma once

#include <optional>

#include "attention/key_rows.h"
#include "attention/operand.h"
#include "attention/options.h"
#include "base/limits.h"
#include "regard/attention.h"

namespace regard {

/// A window side wider than any distance between a position and a key.
constexpr int64_t open_side = int64_t{1} << 34;

class Program;

struct Dropout {
  std::uint64_t seed;
  int threshold;  // A weight is cleared if its 16-bit draw is below this.
  double factor;  // What the others are multiplied by.
};

struct Problem {
  Dims batch;  // For a packed batch, (B,).
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t query_len = 0;  // Both lengths are the totals in a packed batch.
  int64_t key_len = 0;    // With pages, the longest.
  int head_dim = 0;
  int value_dim = 0;

  Input q, k, v;
  Input w;                           // Additive scores only. One row for each head.
  Input q_offsets, k_offsets;        // Packed batches only.
  const PageTable* pages = nullptr;  // Takes the place of `k_offsets`, and of the data of k and v.
  Output out, lse, state;

  double scale = 1;
  std::optional<double> softcap;
  int64_t left = open_side;  // The window, with `causal` folded in.
  int64_t right = open_side;
  std::optional<int64_t> query_offset;
  Input query_offsets, key_lengths;
  Input mask, bias, sinks;
  const Program* program = nullptr;  // It runs after the softcap.
  ScoreTerms terms;
  std::optional<BlockMask> blocks;
  std::optional<Dropout> dropout;
  double tolerance = 0;
  Precision precision = Precision::exact;
  SkipReport* report = nullptr;
  /// Whether a row's bits must not depend on how many queries its sequence has.
  bool invariant = false;

  int64_t sequences() const { return element_count(batch); }
  bool packed() const { return bool{q_offsets}; }
  /// Whether each sequence has lengths of its own.
  bool ragged() const { return packed() || pages != nullptr; }
  /// Query heads for each KV head.
  int64_t group() const { return heads / kv_heads; }
  int64_t longest_query_len() const { return longest(q_offsets, query_len); }
  int64_t longest_key_len() const { return longest(k_offsets, key_len); }
  int64_t shortest_key_len() const;

 private:
  int64_t longest(const Input& offsets, int64_t dense) const;
};

struct KeyRange {
  int64_t begin;
  int64_t end;

  int64_t first_tile() const { return begin - begin % cpu::tile_keys; }
};

/// One sequence of a problem.
struct Sequence {
  Sequence(const Problem& problem, int64_t index);

  int64_t index;
  int64_t first_query = 0;  // Where a packed sequence starts.
  int64_t first_key = 0;
  int64_t query_len;
  int64_t key_len;
  int64_t key_limit;  // Keys from here on are hidden.
  int64_t query_offset;

  KeyRows k, v;
  InputSlice q, w, mask, bias, sinks;
  OutputSlice out, lse, state;
};

/// Up to `strip_rows` consecutive rows of one KV head. Its rows are all its query heads at query 0,
/// then all at query 1, and so on: the heads share each key that is loaded, and a strip spans few
/// positions, which wastes little on a causal diagonal.
struct Strip {
  static constexpr int64_t unplanned = -1;

  int64_t kv_head;
  int64_t group;
  int64_t index;  // Among the strips of this KV head, unless it is `unplanned`.
  int64_t first_query;
  int64_t last_query;
  int64_t first_member;  // Which head of the group the first row is.
  int rows;
  int vectors;

  /// Calls `visit(lane, head, query)` for each row.
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    if (group == 1) {  // The common case, in a form that the compiler can vectorise.
      const Strip strip = *this;
      for (int lane = 0; lane < strip.rows; ++lane) {
        visit(lane, strip.kv_head, strip.first_query + lane);
      }
      return;
    }
    int64_t query = first_query;
    int64_t member = first_member;
    for (int lane = 0; lane < rows; ++lane) {
      visit(lane, kv_head * group + member, query);
      if (++member == group) {
        member = 0;
        ++query;
      }
    }
  }

  /// Where the rows lie in `slice`: `width` columns from `first_column` on.
  template <class Byte>
  cpu::RowList<Byte> rows_in(const Slice<Byte> slice, int width, int64_t first_column = 0) const {
    cpu::RowList<Byte> list;
    list.count = rows;
    list.format = slice.format(width);
    for_each_row([&](int lane, int64_t head, int64_t query) {
      list.rows[lane] = slice.at(head, query, first_column);
    });
    return list;
  }
};

}  // namespace regard
