// Rows of 16-bit elements in shared memory, and their ways in and out.
#pragma once

#include "cuda/kernels/elements.h"

namespace regard::cuda {

/// A row is cut into chunks of 16 bytes, and its number changes their order. So eight rows' chunks
/// of the same channels lie in different banks. `base` is a multiple of 128.
template <int Rows, int Width>
struct Tile {
  static constexpr int chunks = Width / 8;
  static constexpr int bytes = Rows * Width * 2;
  Shared base;

  REGARD_DEVICE Shared at(int row, int chunk) const {
    return base + row * Width * 2 + ((chunk ^ (row & 7)) << 4);
  }
  /// The same as `at(row + rows, chunk + chunks)` for multiples of 8 and of 2, and a chunk below 2.
  /// In this form, unrolled loops need only four addresses.
  REGARD_DEVICE Shared at(int row, int chunk, int rows, int more_chunks) const {
    return (at(row, chunk) ^ (more_chunks & 7) << 4) + rows * Width * 2 + (more_chunks & ~7) * 16;
  }

  /// Calls `visit(row, chunk)` for this thread's share.
  template <class Visit>
  REGARD_DEVICE static void each_chunk(const Visit& visit) {
    REGARD_ROLLED
    for (int row = here(thread_index()) / chunks; row < Rows; row += block_threads / chunks) {
      visit(row, thread_index() & (chunks - 1));
    }
  }

  /// Starts to copy `width` channels from `address(row)`. A row for which that is null, and all
  /// other channels, become 0.
  template <class Address>
  REGARD_DEVICE void load(const Address& address, int width, bool aligned) const {
    if (aligned) {
      return each_chunk([&](int row, int chunk) {
        const std::byte* from = address(row);
        const bool reads = from != nullptr && 8 * chunk < width;
        copy_async(at(row, chunk), from + (reads ? 16 * chunk : 0), reads);
      });
    }
    each_chunk([&](int row, int chunk) {
      const auto* from = reinterpret_cast<const std::uint16_t*>(address(row));
      Fragment values{};
      REGARD_UNROLLED
      for (int i = 0; i < 8; ++i) {
        if (from != nullptr && 8 * chunk + i < width)
          values.words[i / 2] |= uint32_t{from[8 * chunk + i]} << i % 2 * 16;
      }
      store_shared(at(row, chunk), values);
    });
  }

  /// The same for `count` rows that lie `stride` bytes apart, in far fewer instructions. Of up to
  /// 32 rows, it takes only those that are `wanted`.
  REGARD_DEVICE void load_run(const std::byte* first, int64_t stride, int count, int width,
                              bool aligned, uint32_t wanted = ~0U) const {
    const auto takes = [&](int row) { return row < count && (wanted >> (row & 31) & 1) != 0; };
    if (!aligned)
      return load([&](int row) { return takes(row) ? first + row * stride : nullptr; }, width,
                  false);
    const int thread = here(thread_index()) & (block_threads - 1);
    const int chunk = thread % chunks;
    const std::byte* from = first + thread / chunks * stride + 16 * chunk;
    if (8 * chunk >= width) count = 0;
    REGARD_UNROLLED
    for (int row = 0; row < Rows; row += block_threads / chunks) {
      copy_async(at(row + thread / chunks, chunk), from, takes(row + thread / chunks));
      from += block_threads / chunks * stride;
    }
  }

  template <class Address>
  REGARD_DEVICE void store(const Address& address, int width, bool aligned) const {
    each_chunk([&](int row, int chunk) {
      const auto values = load_shared<Fragment>(at(row, chunk));
      std::byte* to = address(row);
      if (to == nullptr || 8 * chunk >= width) return;
      if (aligned) {
        reinterpret_cast<Fragment*>(to)[chunk] = values;
        return;
      }
      REGARD_UNROLLED
      for (int i = 0; i < 8; ++i) {
        if (8 * chunk + i < width) {
          reinterpret_cast<std::uint16_t*>(to)[8 * chunk + i] =
              static_cast<std::uint16_t>(values.words[i / 2] >> i % 2 * 16);
        }
      }
    });
  }

  /// Writes a warp's 16 rows of sums, times a factor for each of the thread's two.
  template <DType Type>
  REGARD_DEVICE void put(int first_row, const Sums (&sums)[chunks], float upper,
                         float lower) const {
    REGARD_UNROLLED
    for (int n = 0; n < chunks; ++n) {
      const Shared own = at(first_row + lane_row(), n) + 2 * lane_column();
      store_shared(own, pack<Type>(sums[n][0] * upper, sums[n][1] * upper));
      store_shared(own + 8 * Width * 2, pack<Type>(sums[n][2] * lower, sums[n][3] * lower));
    }
  }

  /// A barrier too.
  template <DType Type>
  REGARD_DEVICE bool has_non_finite() const {
    uint32_t found = 0;
    each_chunk([&](int row, int chunk) {
      for (const uint32_t word : load_shared<Fragment>(at(row, chunk)).words)
        found |= non_finite<Type>(word);
    });
    return barrier_any(found != 0);
  }

  template <DType Type>
  REGARD_DEVICE void clear_non_finite() const {
    each_chunk([&](int row, int chunk) {
      auto values = load_shared<Fragment>(at(row, chunk));
      for (uint32_t& word : values.words) word &= ~((non_finite<Type>(word) >> 15) * 0xffff);
      store_shared(at(row, chunk), values);
    });
    barrier();
  }

 private:
  /// Sets the top bit of each half whose exponent has all bits set.
  template <DType Type>
  REGARD_DEVICE static uint32_t non_finite(uint32_t word) {
    constexpr uint32_t exponents = Type == DType::bfloat16 ? 0x7f807f80 : 0x7c007c00;
    return ((word & exponents) + (0x80008000 - exponents)) & 0x80008000;
  }
};

}  // namespace regard::cuda
