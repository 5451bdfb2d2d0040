// The arithmetic that position encodings share.
#pragma once

#include <cmath>
#include <cstdint>

namespace regard {

inline double frequency(double base, std::int64_t pair, std::int64_t dims) {
  return std::pow(base, -2 * static_cast<double>(pair) / static_cast<double>(dims));
}

/// The frequency of a column of sinusoidal positions, and its value at a position.
inline double sinusoid_frequency(std::int64_t column, std::int64_t width) {
  return frequency(10000, column / 2, width);
}
inline double sinusoid(std::int64_t position, std::int64_t column, double frequency) {
  const double angle = static_cast<double>(position) * frequency;
  return column % 2 == 0 ? std::sin(angle) : std::cos(angle);
}

/// Turns the pairs (first[i · step], second[i · step]). `angles` has the cosines, then the sines.
/// With `first` and `second` swapped, it turns the other way.
template <class Real>
void turn_pairs(const Real* angles, int pairs, Real* first, Real* second, int step) {
  for (int pair = 0; pair < pairs; ++pair) {
    const Real a = first[pair * step];
    const Real b = second[pair * step];
    first[pair * step] = a * angles[pair] - b * angles[pairs + pair];
    second[pair * step] = b * angles[pair] + a * angles[pairs + pair];
  }
}

/// Turns a row's first 2 · `pairs` channels.
template <class Real>
void turn_row(const Real* angles, int pairs, bool interleaved, Real* row) {
  interleaved ? turn_pairs(angles, pairs, row, row + 1, 2)
              : turn_pairs(angles, pairs, row, row + pairs, 1);
}

}  // namespace regard
