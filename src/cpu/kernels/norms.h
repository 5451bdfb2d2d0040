// LayerNorm and RMSNorm of one row. They differ only in whether the mean is taken off.
#pragma once

#include "cpu/kernels/along_row.h"

namespace regard::cpu {

/// Gives a row's elements with mean 0 and variance 1.
template <class Isa>
struct Standardised {
  const float* x;
  float mean = 0;
  float scale = 1;

  REGARD_INLINE explicit Standardised(const NormRow& row) : x(row.x) {
    const auto width = static_cast<float>(row.width);
    if (row.centres) {
      mean = sum_along_row<Isa>(row.width, [&](const auto at) { return at.load(x); }) / width;
    }
    const float squares = sum_along_row<Isa>(row.width, [&](const auto at) {
      const Vec<Isa> centred = at.load(x, mean) - mean;
      return centred * centred;
    });
    scale = 1 / std::sqrt(squares / width + row.epsilon);
  }

  template <class At>
  REGARD_INLINE Vec<Isa> operator()(const At& at) const {
    return (at.load(x, mean) - mean) * scale;
  }
};

template <class Isa>
void normalise(const NormRow& row, const float* bias, float* y) {
  const Standardised<Isa> unit(row);
  const float* weight = row.weight;
  along_row<Isa>(row.width, [=](const auto at) {
    at.store(Isa::fma(unit(at), at.load(weight), bias == nullptr ? Vec<Isa>{} : at.load(bias)), y);
  });
}

/// With u the standardised row and g = dY · weight: dX = scale · (g - mean(g) - u · mean(g · u)).
template <class Isa>
void normalise_backward(const NormRow& row, const float* d_y, const NormGradients& gradients) {
  const Standardised<Isa> unit(row);
  const NormGradients d = gradients;  // Copies that the stores cannot alias.
  const float* weight = row.weight;
  Vec<Isa> sum{};
  Vec<Isa> dot{};
  along_row<Isa>(row.width, [&](const auto at) {
    const Vec<Isa> given = at.load(d_y);
    const Vec<Isa> weighted = given * at.load(weight);
    const Vec<Isa> u = unit(at);
    sum += weighted;
    dot = Isa::fma(weighted, u, dot);
    at.store(Isa::fma(given, u, at.load(d.weight)), d.weight);
    at.store(given + at.load(d.bias), d.bias);
  });
  const auto width = static_cast<float>(row.width);
  const float mean = row.centres ? sum_lanes<Isa>(sum) / width : 0;
  const float along = sum_lanes<Isa>(dot) / width;
  along_row<Isa>(row.width, [=](const auto at) {
    const Vec<Isa> d_x = (at.load(d_y) * at.load(weight) - mean - unit(at) * along) * unit.scale;
    at.store(d.addend == nullptr ? d_x : d_x + at.load(d.addend), d.x);
  });
}

}  // namespace regard::cpu
