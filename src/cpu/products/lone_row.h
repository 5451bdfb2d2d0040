// The decode products for one row of Real. Each vector that is loaded gets a single multiply-add,
// so every other instruction counts. The rows are read almost in the order of memory, and so
// prefetch ahead within themselves. The sums have the same order as in decode.h.
#pragma once

#include "cpu/products/lane_sums.h"

namespace regard::cpu {

/// Query rows that share each vector of a key or value. More would not leave registers for sums.
constexpr int rows_at_once = 4;

template <class Isa>
bool is_lone_row(int rows, const RowSegments& read) {
  return rows == 1 && size_of(read.format.dtype) == sizeof(Real<Isa>);
}

/// Calls `function.operator()<Far>()`. Rows are far, in memory, if there are any `coming` to
/// prefetch.
template <class Isa, class Function>
REGARD_INLINE auto with_distance(const RowSegments& coming, const Function& function) {
  return coming.row_stride == 0 ? function.template operator()<false>()
                                : function.template operator()<prefetches_each_vector<Isa>>();
}

/// Rows with a tail `Straddle` cache lines. Other rows that are near are not prefetched: Ice Lake
/// reads them up to half as fast again without.
template <class Isa, bool Far, bool Straddle, bool Tail = false>
REGARD_INLINE Vec<Isa> load_streaming(const RowAccess<Isa, Real<Isa>>& access,
                                      const std::byte* address, int64_t stride) {
  const auto here = reinterpret_cast<std::uintptr_t>(address);
  if (prefetches_each_vector<Isa> && (Far || Straddle)) prefetch_to_l1<Isa>(here + 6 * stride);
  if (Far) prefetch_to_l2<Isa>(here + steps_ahead * stride);
  return Tail ? access.load_tail(address) : load<Isa>(address);
}

/// A whole segment.
template <class Isa, bool Far, bool Tail>
REGARD_INLINE void score_lone_segment(const RowAccess<Isa, Real<Isa>> access, const std::byte* key,
                                      int64_t stride, const Real<Isa>* query, Real<Isa>* scores) {
  constexpr int64_t size = sizeof(Real<Isa>);
  constexpr int at_once = std::min(4, Isa::lanes);  // Keys
  Vec<Isa> joined[segment_keys / at_once];
  REGARD_UNROLL
  for (Vec<Isa>& block : joined) {
    Vec<Isa> sums[at_once];
    REGARD_UNROLL
    for (int k = 0; k < at_once; ++k)
      sums[k] = load<Isa>(query) * load_streaming<Isa, Far, Tail>(access, key + k * stride, stride);
    const std::byte* part = key + Isa::lanes * size;
    const Real<Isa>* factor = query + rows_at_once * Isa::lanes;
    for (const std::byte* end = key + access.whole() * size; part != end;
         part += Isa::lanes * size, factor += rows_at_once * Isa::lanes) {
      REGARD_UNROLL
      for (int k = 0; k < at_once; ++k)
        sums[k] =
            Isa::fma(load<Isa>(factor),
                     load_streaming<Isa, Far, Tail>(access, part + k * stride, stride), sums[k]);
    }
    REGARD_UNROLL
    for (int k = 0; k < (Tail ? at_once : 0); ++k) {
      sums[k] = Isa::fma(load<Isa>(factor),
                         load_streaming<Isa, Far, true, true>(access, part + k * stride, stride),
                         sums[k]);
    }
    block = join_all<Isa, 1, at_once>(sums);
    key += at_once * stride;
  }
  for (int first = 0; first < segment_keys; first += Isa::lanes) {
    store<Isa>(join_all<Isa, at_once, Isa::lanes / at_once>(joined + first / at_once),
               scores + first);
  }
}

/// Scores the tile's whole segments, and returns the key after them.
template <class Isa, bool Far>
[[gnu::noinline]] int score_lone_row(const Real<Isa>* query, const RowSegments& keys,
                                     const DecodeTile<Real<Isa>> scores) {
  const RowAccess<Isa, Real<Isa>> access(keys.format);
  const int64_t stride = keys.row_stride;
  int key = scores.keys.begin / segment_keys * segment_keys;
  for (; key + segment_keys <= scores.keys.end; key += segment_keys) {
    if (access.whole() == access.width()) {
      score_lone_segment<Isa, Far, false>(access, keys.row(key), stride, query, scores.data + key);
    } else {
      score_lone_segment<Isa, Far, true>(access, keys.row(key), stride, query, scores.data + key);
    }
  }
  return key;
}

/// `Vectors` vectors of each value from `column` on. With `Tail`, the last is the row's tail.
template <class Isa, bool Far, int Vectors, bool Tail>
[[gnu::noinline]] void accumulate_lone_panel(const DecodeTile<Real<Isa>> weights,
                                             const RowSegments& values, int column,
                                             const Real<Isa>* rescale, Real<Isa>* out) {
  const RowAccess<Isa, Real<Isa>> access(values.format);
  const int64_t stride = values.row_stride;
  const auto part = [&](const std::byte* value, int v) __attribute__((always_inline)) {
    const std::byte* address = value + v * sizeof(Vec<Isa>);
    return Tail && v == Vectors - 1 ? load_streaming<Isa, Far, true, true>(access, address, stride)
                                    : load_streaming<Isa, Far, Tail>(access, address, stride);
  };
  Vec<Isa> totals[Vectors];
  Vec<Isa> keep = Isa::broadcast(rescale == nullptr ? 0 : *rescale);
  REGARD_UNROLL
  for (int v = 0; v < Vectors; ++v) {  // -0 adds nothing, not even a sign.
    totals[v] = rescale == nullptr ? -Vec<Isa>{} : load<Isa>(out + column + v * Isa::lanes);
  }
  for (unsigned key = weights.keys.begin, last = weights.keys.end; key < last;
       keep = Isa::broadcast(1)) {
    const std::byte* value = values.row(key) + column * sizeof(Real<Isa>);
    const Real<Isa>* weight = weights.data + key;
    key = std::min((key / segment_keys + 1) * segment_keys, last);
    Vec<Isa> sums[Vectors];
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[v] = Isa::broadcast(*weight) * part(value, v);
    const Real<Isa>* const end = weights.data + key;
    ++weight;
    REGARD_PRAGMA(GCC unroll 3)
    for (; weight != end; ++weight) {
      value += stride;
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[v] = Isa::fma(Isa::broadcast(*weight), part(value, v), sums[v]);
    }
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) totals[v] = Isa::fma(keep, totals[v], sums[v]);
  }
  REGARD_UNROLL
  for (int v = 0; v < Vectors; ++v) store<Isa>(totals[v], out + column + v * Isa::lanes);
}

template <class Isa, bool Far>
void accumulate_lone_row(const DecodeTile<Real<Isa>>& weights, const RowSegments& values,
                         const Real<Isa>* rescale, Real<Isa>* out) {
  constexpr int most = 8;  // Enough sums to hide the latency of a multiply-add.
  const int width = values.format.width;
  for (int column = 0; column < width; column += most * Isa::lanes) {
    const int count = std::min(most * Isa::lanes, width - column);
    with_constant<most>(static_cast<int>(ceil_div(count, Isa::lanes)), [&]<int Vectors>() {
      if (count % Isa::lanes == 0) {
        accumulate_lone_panel<Isa, Far, Vectors, false>(weights, values, column, rescale, out);
      } else {
        accumulate_lone_panel<Isa, Far, Vectors, true>(weights, values, column, rescale, out);
      }
    });
  }
}

}  // namespace regard::cpu
