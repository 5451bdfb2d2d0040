// The float32 totals of a few rows, before an integer product's first segment and after its last.
#pragma once

#include "cpu/kernels/along_row.h"

namespace regard::cpu {

template <class Isa>
[[gnu::noinline]] void start_totals(const float* start, int rows, float* totals) {
  for (int column = 0; column < widest_columns; column += Isa::lanes) {
    const Vec<Isa> own = load<Isa>(start + column);
    for (int row = 0; row < rows; ++row) store<Isa>(own, totals + row * widest_columns + column);
  }
}

template <class Isa>
[[gnu::noinline]] void store_totals(const float* totals, int first, int end,
                                    const Destination& to) {
  const Destination own = to;  // A copy that the stores cannot alias.
  for (int row = first; row < std::min(end, own.rows); ++row) {
    const float* sums = totals + row * widest_columns;
    const float* addend = own.addend == nullptr ? nullptr : own.addend + row * own.addend_pitch;
    float* c = own.c + row * own.c_pitch;
    along_row<Isa>(own.columns, [=](const auto at) __attribute__((always_inline)) {
      at.store(addend == nullptr ? at.load(sums) : at.load(sums) + at.load(addend), c);
    });
  }
}

}  // namespace regard::cpu
