// The float32 totals of an integer product, before its first segment and after its last.
#pragma once

#include "cpu/kernels/along_row.h"

namespace regard::cpu {

template <class Isa>
void start_totals(const float* bias, int rows, float* totals) {
  for (int column = 0; column < widest_columns; column += Isa::lanes) {
    const Vec<Isa> start = bias == nullptr ? Vec<Isa>{} : load<Isa>(bias + column);
    for (int row = 0; row < rows; ++row) store<Isa>(start, totals + row * widest_columns + column);
  }
}

template <class Isa>
void store_totals(const float* totals, int rows, int columns, const float* addend,
                  int64_t addend_pitch, float* c, int64_t c_pitch) {
  for (int row = 0; row < rows; ++row, totals += widest_columns, c += c_pitch) {
    const float* own = addend == nullptr ? nullptr : addend + row * addend_pitch;
    along_row<Isa>(columns, [=](const auto at) __attribute__((always_inline)) {
      at.store(own == nullptr ? at.load(totals) : at.load(totals) + at.load(own), c);
    });
  }
}

}  // namespace regard::cpu
