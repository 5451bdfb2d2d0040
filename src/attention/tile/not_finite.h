// Values that hold NaN or Inf. Packing turns those into 0, since a weight of 0 would not hide them.
#pragma once

#include "attention/forward/row_sums.h"
#include "base/quantised.h"

namespace regard {

/// Gives them back to the rows that see their keys. `score(row, key)` is -inf for a hidden key.
template <class Real, class Score>
void add_not_finite(const KeyRows::List& values, cpu::KeySpan keys, int rows, const Score& score,
                    const RowSums<Real>& sums) {
  const cpu::RowLayout& format = values.format;
  for (int key = keys.begin; key < keys.end; ++key) {
    int seeing[cpu::max_strip_rows];
    int count = 0;
    for (int row = 0; row < rows; ++row) {
      if (score(row, key) != -infinity<Real>) seeing[count++] = row;
    }
    for (int column = 0; count > 0 && column < format.width; ++column) {
      const Real value =
          format.dtype == DType::int8
              ? dequantise(values.row(key), format.width, format.group_shift, column)
              : read_real<Real>(values.row(key) + column * format.column_stride, format.dtype);
      if (std::isfinite(value)) continue;
      for (const int row : std::span(seeing, count)) {
        sums.weighted(row)[column] += value;
      }
    }
  }
}

}  // namespace regard
