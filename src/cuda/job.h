// A Problem as the kernels take it: plain data, passed by value with each launch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "regard/view.h"

namespace regard::cuda {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

constexpr int block_threads = 128;
constexpr int block_warps = block_threads / 32;
/// The keys of a tile, whose visibility to one query is one word.
constexpr int tile_keys = 64;
constexpr int largest_head_dim = 256;

/// In device memory. Strides are in bytes, and 0 along each axis that broadcasts.
struct Array {
  std::byte* data = nullptr;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  DType dtype = DType::float32;

  constexpr explicit operator bool() const { return data != nullptr; }
  template <class T = std::byte>
  constexpr T* at(int64_t sequence, int64_t head = 0, int64_t row = 0, int64_t column = 0) const {
    return reinterpret_cast<T*>(data + sequence * sequence_stride + head * head_stride +
                                row * row_stride + column * column_stride);
  }
};

/// Which keys a dense mask, or a bias, leaves visible. A column is a tile.
struct Bitmap {
  Array source{};
  Array words{};
  /// A `Seen` for each 64 queries.
  Array summaries{};
  /// 1 along each axis that broadcasts.
  int sequences = 0, heads = 0, rows = 0, tiles = 0;
};

enum class Seen : std::uint8_t { none, some, all };

/// The parts of a BlockTable.
struct Blocks {
  Array starts{};  // A row is 64 queries.
  const int64_t* runs = nullptr;
  const uint64_t* patterns = nullptr;
};

/// What the backward pass needs of a row: its weights are 2^((s - max) · log2(e) + shift).
struct alignas(16) RowTerms {
  float max;
  float shift;
  float delta;
  float rounding;  // At most so much of dO·O is due to that of O.
};

/// The inputs of `merge`. Its results are a Job's `out`, and its `lse` or `state`.
struct Merging {
  static constexpr int most_parts = 8;
  int parts = 0;
  Array outputs[most_parts]{}, lses[most_parts]{};
};

/// `rope`, from a Job's `q` to its `out`. The tables' row is the position.
struct Rotating {
  Array positions{}, cos{}, sin{};
  int table_rows = 0, pairs = 0;
  bool interleaved = false, inverse = false;
};

struct Job {
  int sequences = 0, heads = 0, kv_heads = 0, group = 0;
  /// The totals in a packed batch. With pages, the keys that a row of the table has room for.
  int query_len = 0, key_len = 0;
  int head_dim = 0, value_dim = 0;
  /// Whether all rows of 16-bit elements are whole, aligned chunks of 16 bytes.
  bool aligned = false;

  /// With pages, the sequence of k and v is the page.
  Array q{}, k{}, v{}, out{}, lse{}, state{};
  Array q_offsets{}, k_offsets{};
  Array page_table{}, page_lengths{};  // The table's head is the page's index.
  int pages = 0, page_size = 0;

  float scale = 1;
  float softcap = 0;
  int64_t left = 0, right = 0;
  bool has_query_offset = false;
  int64_t query_offset = 0;
  Array query_offsets{}, key_lengths{}, slopes{}, sinks{};
  Array relative_bias{};
  int radius = 0;
  Bitmap mask{}, bias{};
  Blocks blocks{};

  bool drops = false;
  uint64_t seed = 0;
  const uint64_t* seed_offset = nullptr;
  uint32_t drop_threshold = 0;
  float drop_factor = 1;

  /// The keys of a row are cut into this many parts. A part's row has its sums of the values, and
  /// then its state.
  int splits = 1;
  Array parts{};
  int64_t split_stride = 0;

  Array d_out{}, d_lse{}, d_q{}, d_k{}, d_v{}, d_bias{}, d_sinks{};
  Array terms{};
  /// `relative_parts` has each query block's share of `d_relative_bias`, along its sequence axis.
  Array d_relative_bias{}, relative_parts{};
  bool is_backward = false;

  Merging merging{};
  Rotating rotating{};
};

/// Kernels are compiled for a head size of 64, 128 or 256, and pad smaller ones with zeros. Those
/// that are not `general` leave out what would cost the common calls their registers.
struct Variant {
  DType dtype;
  int width;
  bool general;
};

enum class Kernel : std::uint8_t {
  prepare,
  mask_bitmap,
  bias_bitmap,
  forward,
  combine,
  backward_queries,
  backward_keys,
  backward_bias,
  backward_sinks,
  backward_relative,
  sum_relative,
  merge,
  rope
};

/// The rows of a block: 16 for each warp, or in the plain forward pass 32, so that each fragment
/// from shared memory serves two products.
constexpr int block_rows = 64;
constexpr int forward_rows(bool general) {
  return general ? block_rows : 2 * block_rows;
}
/// The rows that pass by a block at a time in the backward pass.
constexpr int step_rows(int width) {
  return width <= 128 ? 32 : 16;
}
/// The channels of dK and dV that a block has registers for.
constexpr int key_gradient_width(int width) {
  return width < 128 ? width : 128;
}

/// The blocks of `rows` rows that cover all sequences. `length` is each one's, or the total if
/// `packed`.
constexpr int64_t blocks_over(const Job& job, bool packed, int64_t length, int rows) {
  return packed ? length / rows + job.sequences : job.sequences * ((length + rows - 1) / rows);
}

/// The entries that a gradient has along an axis: one if it is a sum over it.
constexpr int extent(int64_t stride, int size) {
  return stride == 0 ? 1 : size;
}

}  // namespace regard::cuda
