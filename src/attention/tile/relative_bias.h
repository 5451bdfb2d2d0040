// The score term that looks a key's distance up in a table.
#pragma once

#include <algorithm>

#include "attention/operand.h"
#include "cpu/tile_kernels.h"
#include "regard/attention.h"

namespace regard {

class RelativeBias {
 public:
  RelativeBias() = default;
  RelativeBias(const auto& call, const AttentionOptions& options) {
    if (!options.relative_bias) return;
    const ConstView& table = *options.relative_bias;
    if (table.rank() == 0 || table.shape()[-1] % 2 != 1) {
      call.check().refuse("relative_bias has shape ", table.shape(), ", expected (..., H, 2R + 1)");
    }
    table_ = call.rows_per_head("relative_bias", table, "(..., H, 2R + 1)");
    radius_ = table.shape()[-1] / 2;
  }

  explicit operator bool() const { return bool{table_}; }
  const Input& table() const { return table_; }
  int64_t radius() const { return radius_; }
  int64_t entry(int64_t key, int64_t position) const {
    return radius_ + std::clamp(key - position, -radius_, radius_);
  }

  template <class Real>
  void add(const cpu::Kernels<Real>& kernels, const auto& place,
           const cpu::ScoreTile<Real>& scores) const {
    const InputSlice own = place.slice(table_);
    const Layout layout = layout_for(place, kernels.strip_rows);
    Real terms[most_terms];
    std::fill_n(terms, layout.size, 0);
    with_floating_type(own.dtype, [&]<class T>(T) {
      for_each_term(place, layout, scores.keys, [&](int term, int64_t head, int64_t at) {
        terms[term] = convert<Real>(read<T>(own.at(head, 0, at)));
      });
    });
    kernels.passes.add_terms(scores, terms + layout.first, layout.key_stride);
  }

  /// Calls `add(head, entry, gradient)` with the tile's sums.
  template <class Real>
  void differentiate(const cpu::Kernels<Real>& kernels, const auto& place,
                     const cpu::ScoreTile<Real>& d_scores, const auto& add) const {
    const Layout layout = layout_for(place, kernels.strip_rows);
    Real sums[most_terms];
    std::fill_n(sums, layout.size, 0);
    kernels.passes.sum_terms(d_scores, sums + layout.first, layout.key_stride);
    for_each_term(place, layout, d_scores.keys,
                  [&](int term, int64_t head, int64_t at) { add(head, at, sums[term]); });
  }

 private:
  static constexpr int most_terms = cpu::tile_keys * cpu::max_strip_rows;

  /// A tile has one term for each row if it lies beyond the table, and one for each diagonal if its
  /// rows are of one head. Only otherwise does each score have its own.
  struct Layout {
    int key_stride;
    int first;
    int size;
  };

  Layout layout_for(const auto& place, int strip_rows) const {
    const auto [first, last] = place.positions();
    if (entry(0, last) == entry(cpu::tile_keys - 1, first)) return {0, 0, strip_rows};
    if (place.strip.group == 1) return {-1, cpu::tile_keys - 1, cpu::tile_keys + strip_rows};
    return {strip_rows, 0, cpu::tile_keys * strip_rows};
  }

  void for_each_term(const auto& place, const Layout& layout, cpu::KeySpan keys,
                     const auto& visit) const {
    if (layout.key_stride == -1) {
      const int64_t first = place.positions().first;
      for (int diagonal = 1 - keys.end; diagonal < place.strip.rows - keys.begin; ++diagonal)
        visit(layout.first + diagonal, place.strip.kv_head, entry(0, first + diagonal));
      return;
    }
    const int end = layout.key_stride == 0 ? keys.begin + 1 : keys.end;
    place.for_each_row([&](int lane, int64_t head, int64_t position) {
      for (int key = keys.begin; key < end; ++key)
        visit(key * layout.key_stride + lane, head, entry(key, position));
    });
  }

  Input table_;
  int64_t radius_ = 0;
};

}  // namespace regard
