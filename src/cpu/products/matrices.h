// The tile products' register block, on matrices of any small shape.
#pragma once

#include "cpu/products/tile_products.h"

namespace regard::cpu {

template <class Isa, int Rows, int Vectors, class Prefetch>
REGARD_INLINE void multiply_matrix_block(const MatrixProduct<Real<Isa>>& product, int row,
                                         int column, Prefetch&& prefetch) {
  const std::ptrdiff_t row_stride = product.transposed ? 1 : product.a.pitch;
  const std::ptrdiff_t step_stride = product.transposed ? product.a.pitch : 1;
  Vec<Isa> sums[Rows][Vectors];
  sum_in_registers<Isa, FusedMultiplyAdd<Isa>>(
      {product.a.data + row * row_stride, row_stride, step_stride}, product.b.data + column,
      product.b.pitch, product.steps, LoadVector<Isa>(), sums, prefetch);
  if (product.addend.data != nullptr) {
    const Vec<Isa> keep = Isa::broadcast(product.keep);
    each_sum<Isa>(
        sums, product.addend[row] + column, product.addend.pitch,
        [&](Vec<Isa>& sum, int /*row*/, Real<Isa>* address)
            __attribute__((always_inline)) { sum = Isa::fma(keep, load<Isa>(address), sum); });
  }
  store_block<Isa>(sums, nullptr, product.c[row] + column, product.c.pitch);
}

/// A lone row needs a wider block to keep the multipliers busy.
template <class Isa>
void multiply_matrix_row(const MatrixProduct<Real<Isa>>& product) {
  constexpr int widest = 8;
  int column = 0;
  for (; column + (widest - 1) * Isa::lanes < product.width; column += widest * Isa::lanes) {
    multiply_matrix_block<Isa, 1, widest>(product, 0, column, [] {});
  }
  with_constant<widest - 1>(
      static_cast<int>(ceil_div(product.width - column, Isa::lanes)),
      [&]<int Vectors>() { multiply_matrix_block<Isa, 1, Vectors>(product, 0, column, [] {}); });
}

template <class Isa>
void multiply_matrices(const MatrixProduct<Real<Isa>>& product, PrefetchQueue& prefetch) {
  if (product.rows == 1) return multiply_matrix_row<Isa>(product);
  for_each_panel<Isa>(product.width, prefetch, [&](int column, int vectors, int rows_to_prefetch) {
    for_each_register_block<Isa, 6>(
        product.rows, vectors, rows_to_prefetch,
        [=, &prefetch]<int Rows, int Vectors>(int row, int to_prefetch)
            __attribute__((always_inline)) {
              multiply_matrix_block<Isa, Rows, Vectors>(
                  product, row, column, prefetch_rows<Isa>(prefetch, to_prefetch, product.steps));
            });
  });
}

template <class Isa>
void transpose_matrix(RealRows<Real<Isa>> from, int rows, int width, RealRows<Real<Isa>> to) {
  for (int row = 0; row < rows; row += Isa::lanes) {
    for (int column = 0; column < width; column += Isa::lanes) {
      Vec<Isa> block[Isa::lanes];
      REGARD_UNROLL
      for (int i = 0; i < Isa::lanes; ++i) block[i] = load<Isa>(from[row + i] + column);
      Isa::transpose(block);
      REGARD_UNROLL
      for (int i = 0; i < Isa::lanes; ++i) store<Isa>(block[i], to[column + i] + row);
    }
  }
}

template <class Isa>
Real<Isa> dot_rows(const Real<Isa>* x, const Real<Isa>* y, int width) {
  Vec<Isa> sums{};
  int column = 0;
  for (; column + Isa::lanes <= width; column += Isa::lanes) {
    sums = Isa::fma(load<Isa>(x + column), load<Isa>(y + column), sums);
  }
  Real<Isa> sum = sum_lanes<Isa>(sums);
  for (; column < width; ++column) sum += x[column] * y[column];
  return sum;
}

template <class Isa>
void combine_rows(Real<Isa>* out, Real<Isa> a, const Real<Isa>* x, Real<Isa> b, const Real<Isa>* y,
                  int width) {
  for (int column = 0; column < width; column += Isa::lanes) {
    const Vec<Isa> first = load<Isa>(x + column) * a;
    store<Isa>(y == nullptr ? first : Isa::fma(load<Isa>(y + column), Isa::broadcast(b), first),
               out + column);
  }
}

template <class Isa>
constexpr MatrixKernels<Real<Isa>> matrix_kernels{.multiply = multiply_matrices<Isa>,
                                                  .transpose = transpose_matrix<Isa>,
                                                  .dot = dot_rows<Isa>,
                                                  .combine = combine_rows<Isa>};

}  // namespace regard::cpu
