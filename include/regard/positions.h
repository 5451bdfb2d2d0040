// Position encodings.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "regard/executor.h"
#include "regard/export.h"
#include "regard/view.h"

namespace regard {

/// Channel i of a head pairs with channel i + D / 2, and they rotate by position · frequency.
struct Rotary {
  /// Frequency i is base^(-2i / D),
  double base = 10000;
  /// unless you give all D / 2 of them.
  std::vector<double> frequencies{};
};

struct RopeOptions {
  /// Pair i rotates by position · base^(-2i / dims).
  double base = 10000;
  /// Pairs channels (2i, 2i + 1), and not (i, i + dims / 2).
  bool interleaved = false;
  /// How many leading channels rotate. The default is twice the tables' width, or else all.
  std::optional<std::int64_t> dims{};
  /// Your own tables, (positions, dims / 2), in place of `base`. Give both or neither.
  std::optional<ConstView> cos{};
  std::optional<ConstView> sin{};
  /// Rotates the other way, which takes the output's gradient to the input's.
  bool inverse = false;
  /// Null stands for `default_executor()`.
  Executor* executor = nullptr;
};

/// Rotary positions. `x` and `out` are (..., L, D), and may be the same view. `positions` is (L,),
/// or has an axis for each of x's but the last, which may broadcast. With tables it holds integers.
REGARD_API void rope(const ConstView& x, const ConstView& positions, const View& out,
                     const RopeOptions& options = {});

/// Fills `out`, shaped (heads,), with ALiBi's slopes.
REGARD_API void alibi_slopes(const View& out);

/// Fills `out`, shaped (length, width): columns 2i and 2i + 1 are the sine and the cosine of
/// position · 10000^(-2i / width).
REGARD_API void sinusoidal(const View& out);

}  // namespace regard
