// Decode kernels that add in the order of a strip's, so that a row has the same bits in both: a
// score sums its channels one after another, and a weighted sum the keys of a tile. For the scores
// that puts keys in the lanes, at the cost of transposing them.
//
// Rows are whole vectors, and each segment can be read to its end.
#pragma once

#include "cpu/products/decode.h"
#include "cpu/products/tile_products.h"

namespace regard::cpu {

/// From a segment that is read to the one that is prefetched meanwhile, or 0.
template <class Isa>
REGARD_INLINE std::uintptr_t prefetch_distance(const RowSegments& read, const RowSegments& coming,
                                               unsigned key) {
  const auto address = [=](const RowSegments& rows) {
    return reinterpret_cast<std::uintptr_t>(rows.segments[key / segment_keys]);
  };
  return address(coming) == 0 ? 0 : address(coming) - address(read);
}

template <class Isa, class Access>
REGARD_INLINE Vec<Isa> load_and_prefetch(const Access& access, const std::byte* row,
                                         std::ptrdiff_t column, std::uintptr_t distance) {
  prefetch_to_l2<Isa>(reinterpret_cast<std::uintptr_t>(row) + column * Access::size + distance);
  return access.load_whole(row, column);
}

/// scores[row][key], for `Rows` rows and a vector of keys.
template <class Isa, int Rows, class Access>
[[gnu::noinline]] void score_in_order(const Access access, const std::byte* keys, int64_t stride,
                                      std::uintptr_t distance, const Real<Isa>* queries,
                                      Real<Isa>* scores) {
  for (int first = 0; first < access.whole(); first += longest_sum) {
    Vec<Isa> sums[Rows] = {};
    const int end = std::min(first + longest_sum, access.whole());
    for (int column = first; column < end; column += Isa::lanes) {
      Vec<Isa> block[Isa::lanes];
      const std::byte* key = keys;
      REGARD_UNROLL
      for (Vec<Isa>& vector : block) {
        asm("" : "+r"(key));  // Otherwise GCC keeps an address for each key, on the stack.
        vector = load_and_prefetch<Isa>(access, key, column, distance);
        key += stride;
      }
      Isa::transpose(block);
      const Real<Isa>* channels = queries + column * rows_at_once;
      REGARD_UNROLL
      for (int channel = 0; channel < Isa::lanes; ++channel) {
        REGARD_UNROLL
        for (int row = 0; row < Rows; ++row) {
          sums[row] = Isa::fma(Isa::broadcast(channels[row * Isa::lanes + channel]), block[channel],
                               sums[row]);
        }
      }
    }
    REGARD_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Real<Isa>* address = scores + row * tile_keys;
      store<Isa>(first == 0 ? sums[row] : load<Isa>(address) + sums[row], address);
    }
  }
}

template <class Isa>
void score_rows_in_order(const Packed* packed, const RowSegments& keys,
                         const DecodeTile<Real<Isa>>& scores, const RowSegments& coming) {
  with_key_access<Isa>(keys.format, [&](const auto access) {
    for (int key = scores.keys.begin / Isa::lanes * Isa::lanes; key < scores.keys.end;
         key += Isa::lanes) {
      for (int row = 0; row < scores.rows; row += rows_at_once) {
        with_constant<rows_at_once>(std::min(rows_at_once, scores.rows - row), [&]<int Rows>() {
          score_in_order<Isa, Rows>(
              access, keys.row(key), keys.row_stride, prefetch_distance<Isa>(keys, coming, key),
              units_of<Real<Isa>>(packed) + row * access.whole(), scores.row(row) + key);
        });
      }
    }
  });
}

/// `Rows` rows of weights times `Vectors` vectors of each value, from `column` on.
template <class Isa, int Rows, int Vectors, class Access>
[[gnu::noinline]] void accumulate_in_order(const Access access, const DecodeTile<Real<Isa>> weights,
                                           const RowSegments& values, const RowSegments& coming,
                                           int column, const RowTargets<Isa>& targets) {
  Vec<Isa> sums[Rows][Vectors];
  REGARD_UNROLL
  for (int index = 0; index < Rows * Vectors; ++index)
    sums[index / Vectors][index % Vectors] = Vec<Isa>{};
  const int64_t stride = values.row_stride;
  for (unsigned key = weights.keys.begin, last = weights.keys.end; key < last;) {
    const std::byte* value = values.row(key);
    const std::uintptr_t distance = prefetch_distance<Isa>(values, coming, key);
    const Real<Isa>* weight = weights.data + key;
    key = std::min((key / segment_keys + 1) * segment_keys, last);
    for (const Real<Isa>* end = weights.data + key; weight != end; ++weight, value += stride) {
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const bool starts_line = v * Isa::lanes * Access::size % cache_line == 0;
        const Vec<Isa> part =
            starts_line ? load_and_prefetch<Isa>(access, value, column + v * Isa::lanes, distance)
                        : access.load_whole(value, column + v * Isa::lanes);
        REGARD_UNROLL
        for (int row = 0; row < Rows; ++row)
          sums[row][v] = Isa::fma(Isa::broadcast(weight[row * tile_keys]), part, sums[row][v]);
      }
    }
  }
  store_block<Isa>(sums, targets.keep, targets.out + column, targets.pitch);
}

template <class Isa>
void accumulate_rows_in_order(const DecodeTile<Real<Isa>>& weights, const RowSegments& values,
                              const Real<Isa>* rescale, Real<Isa>* out, const RowSegments& coming) {
  const std::ptrdiff_t pitch = packed_pitch(values.format.width);
  with_key_access<Isa>(values.format, [&](const auto access) {
    for (int row = 0; row < weights.rows; row += rows_at_once) {
      const RowTargets<Isa> targets{out + row * pitch, pitch,
                                    rescale == nullptr ? nullptr : rescale + row};
      with_constant<rows_at_once>(std::min(rows_at_once, weights.rows - row), [&]<int Rows>() {
        constexpr int panel = Isa::accumulators >= 4 * Rows ? 4 : 2;
        const DecodeTile<Real<Isa>> own{weights.row(row), weights.keys, Rows};
        int column = 0;
        for (; column + panel * Isa::lanes <= access.whole(); column += panel * Isa::lanes)
          accumulate_in_order<Isa, Rows, panel>(access, own, values, coming, column, targets);
        for (; column < access.whole(); column += Isa::lanes)
          accumulate_in_order<Isa, Rows, 1>(access, own, values, coming, column, targets);
      });
    }
  });
}

}  // namespace regard::cpu
