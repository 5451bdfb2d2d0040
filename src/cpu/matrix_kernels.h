// Kernels on small matrices of our own, for the delta rule.
#pragma once

#include "cpu/tiles.h"

namespace regard::cpu {

/// Each row has room for whole vectors. What lies past its width is arbitrary.
template <class Real>
struct RealRows {
  Real* data = nullptr;
  std::ptrdiff_t pitch = 0;

  Real* operator[](int64_t row) const { return data + row * pitch; }
  RealRows from(int64_t row, int column = 0) const { return {(*this)[row] + column, pitch}; }
};

/// c = a·b + keep · addend, where c is (rows, width) and b is (steps, width).
template <class Real>
struct MatrixProduct {
  RealRows<Real> a;
  bool transposed = false;  // Whether `a` lies as (steps, rows).
  RealRows<Real> b;
  RealRows<Real> c;
  RealRows<Real> addend{};  // It may be absent, or c itself.
  Real keep = 1;
  int rows;
  int steps;  // At least 1.
  int width;
};

template <class Real>
struct MatrixKernels {
  void (*multiply)(const MatrixProduct<Real>& product, PrefetchQueue& prefetch);
  /// It moves squares of up to `max_lanes`, so both need room for whole ones.
  void (*transpose)(RealRows<Real> from, int rows, int width, RealRows<Real> to);
  Real (*dot)(const Real* x, const Real* y, int width);
  /// out = a·x + b·y, where y may be null.
  void (*combine)(Real* out, Real a, const Real* x, Real b, const Real* y, int width);
};

}  // namespace regard::cpu
