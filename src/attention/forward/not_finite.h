// Values that hold NaN or Inf. Packing turns those into 0, since a weight of 0 would not hide them.
#pragma once

#include "attention/forward/row_sums.h"
#include "base/quantised.h"

namespace regard {

/// Gives them back to the rows that see their keys, as a product would have: times
/// `weight(row, key)`, even if that is 0. `visible` is a tile, and -inf where a key is hidden.
template <class Real, class Weight>
void add_not_finite(const KeyRows::List& values, const cpu::ScoreTile<Real>& visible,
                    int strip_rows, const Weight& weight, const RowSums<Real>& sums) {
  const cpu::RowLayout& format = values.format;
  for (int key = visible.keys.begin; key < visible.keys.end; ++key) {
    int seeing[cpu::max_strip_rows];
    int count = 0;
    for (int row = 0; row < visible.rows; ++row) {
      if (visible.data[key * strip_rows + row] != -infinity<Real>) seeing[count++] = row;
    }
    for (int column = 0; count > 0 && column < format.width; ++column) {
      const Real value =
          format.dtype == DType::int8
              ? dequantise(values.row(key), format.width, format.group_shift, column)
              : read_real<Real>(values.row(key) + column * format.column_stride, format.dtype);
      if (std::isfinite(value)) continue;
      for (const int row : std::span(seeing, count)) {
        sums.weighted(row)[column] += weight(row, key) * value;
      }
    }
  }
}

}  // namespace regard
