// The arithmetic of rotary and sinusoidal positions.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace regard {

inline double frequency(double base, std::int64_t pair, std::int64_t dims) {
  return std::pow(base, -2 * static_cast<double>(pair) / static_cast<double>(dims));
}

/// Of each pair among `dims` rotary channels.
inline std::vector<double> rotary_frequencies(double base, std::int64_t dims) {
  std::vector<double> frequencies(dims / 2);
  for (std::int64_t pair = 0; pair < dims / 2; ++pair)
    frequencies[pair] = frequency(base, pair, dims);
  return frequencies;
}

/// One position's row of a rotary table: the cosines, then the sines. Angles are taken in float64,
/// since float32 is off by 0.004 at position 100,000.
template <class Real>
void fill_angles(double position, std::span<const double> frequencies, Real* angles) {
  for (std::size_t pair = 0; pair < frequencies.size(); ++pair) {
    angles[pair] = static_cast<Real>(std::cos(position * frequencies[pair]));
    angles[frequencies.size() + pair] = static_cast<Real>(std::sin(position * frequencies[pair]));
  }
}

/// The frequency of a column of sinusoidal positions, and its value at a position.
inline double sinusoid_frequency(std::int64_t column, std::int64_t width) {
  return frequency(10000, column / 2, width);
}
inline double sinusoid(std::int64_t position, std::int64_t column, double frequency) {
  const double angle = static_cast<double>(position) * frequency;
  return column % 2 == 0 ? std::sin(angle) : std::cos(angle);
}

/// Rotates the pairs (first[i · step], second[i · step]). `angles` has the cosines, then the sines.
/// With `first` and `second` swapped, it rotates the other way.
template <class Real>
void rotate_pairs(const Real* angles, int pairs, Real* first, Real* second, int step) {
  for (int pair = 0; pair < pairs; ++pair) {
    const Real a = first[pair * step];
    const Real b = second[pair * step];
    first[pair * step] = a * angles[pair] - b * angles[pairs + pair];
    second[pair * step] = b * angles[pair] + a * angles[pairs + pair];
  }
}

/// Rotates a row's first 2 · `pairs` channels.
template <class Real>
void rotate_row(const Real* angles, int pairs, bool interleaved, Real* row) {
  interleaved ? rotate_pairs(angles, pairs, row, row + 1, 2)
              : rotate_pairs(angles, pairs, row, row + pairs, 1);
}

}  // namespace regard
