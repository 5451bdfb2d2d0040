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

/// Adds a vector of channels from `column` on, for a vector of keys.
template <class Isa, int Rows, class Access>
REGARD_INLINE void add_channels(const Access& access, const std::byte* key, int64_t stride,
                                std::uintptr_t& coming, int column, const Real<Isa>* queries,
                                Vec<Isa> (&sums)[Rows]) {
  // As many bytes as are read here, but in the order of their addresses, which memory prefers.
  constexpr int bytes = Isa::lanes * Isa::lanes * Access::size;
  REGARD_UNROLL
  for (int line = 0; line < bytes; line += cache_line) prefetch_to_l2<Isa>(coming + line);
  coming += bytes;
  Vec<Isa> block[Isa::lanes];
  REGARD_UNROLL
  for (Vec<Isa>& vector : block) {
    asm("" : "+r"(key));  // Otherwise GCC keeps an address for each key, on the stack.
    vector = access.load_whole(key, column);
    key += stride;
  }
  Isa::transpose(block);
  const Real<Isa>* channels = queries + column * rows_at_once;
  asm volatile("" : "+r"(channels));  // Broadcasts that two calls shared would spill.
  REGARD_UNROLL
  for (int channel = 0; channel < Isa::lanes; ++channel) {
    REGARD_UNROLL
    for (int row = 0; row < Rows; ++row) {
      sums[row] =
          Isa::fma(Isa::broadcast(channels[row * Isa::lanes + channel]), block[channel], sums[row]);
    }
  }
}

/// scores[row][key], for `Rows` rows and `Vectors` vectors of keys. With one, each sum would wait
/// for its last term.
template <class Isa, int Rows, int Vectors, class Access>
[[gnu::noinline]] void score_in_order(const Access access, const std::byte* keys, int64_t stride,
                                      std::uintptr_t distance, const Real<Isa>* queries,
                                      Real<Isa>* scores) {
  std::uintptr_t coming = reinterpret_cast<std::uintptr_t>(keys) + distance;
  for (int first = 0; first < access.whole(); first += longest_sum) {
    Vec<Isa> sums[Vectors][Rows] = {};
    const int end = std::min(first + longest_sum, access.whole());
    for (int column = first; column < end; column += Isa::lanes) {
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        add_channels<Isa>(access, keys + v * Isa::lanes * stride, stride, coming, column, queries,
                          sums[v]);
      }
    }
    REGARD_UNROLL
    for (int index = 0; index < Rows * Vectors; ++index) {
      Real<Isa>* address = scores + index % Rows * tile_keys + index / Rows * Isa::lanes;
      const Vec<Isa> sum = sums[index / Rows][index % Rows];
      store<Isa>(first == 0 ? sum : load<Isa>(address) + sum, address);
    }
  }
}

template <class Isa>
void score_rows_in_order(const Packed* packed, const RowSegments& keys,
                         const DecodeTile<Real<Isa>>& scores, const RowSegments& coming) {
  constexpr int vectors = std::min(2, segment_keys / Isa::lanes);
  constexpr int step = vectors * Isa::lanes;
  with_key_access<Isa>(keys.format, [&](const auto access) {
    for (int key = scores.keys.begin / step * step; key < scores.keys.end; key += step) {
      for (int row = 0; row < scores.rows; row += rows_at_once) {
        with_constant<rows_at_once>(std::min(rows_at_once, scores.rows - row), [&]<int Rows>() {
          score_in_order<Isa, Rows, vectors>(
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
