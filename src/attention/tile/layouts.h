// The sizes of the kernels' layouts, and the ways from one to another.
#pragma once

#include <algorithm>

#include "attention/key_rows.h"
#include "base/scratch.h"
#include "cpu/path.h"

namespace regard {

/// The elements in a strip of `width` columns, whose kernels work on whole blocks of columns, or in
/// as many packed rows.
inline int64_t strip_size(int width, int64_t strip_rows) {
  return cpu::packed_pitch(width) * strip_rows;
}

/// The elements in a tile of packed keys or values.
inline int64_t packed_size(int width) {
  return int64_t{cpu::tile_keys} * cpu::packed_pitch(width);
}

/// The elements in a tile of scores.
template <class Real>
int64_t tile_size(const cpu::TileKernels<Real>& kernels) {
  return int64_t{cpu::tile_keys} * kernels.strip_rows;
}

/// Room for `count` elements in any format that a product packs to.
template <class Real>
cpu::Packed* take_packed(Arena& arena, int64_t count) {
  return arena.take<cpu::Packed>(count * int64_t{sizeof(Real)});
}

/// Rows `span` of a matrix of our own.
template <class Byte, class Real>
cpu::RowList<Byte> matrix_rows(Real* matrix, int pitch, cpu::KeySpan span, int width) {
  cpu::RowList<Byte> list;
  list.count = span.end;
  list.format = {.dtype = detail::dtype_of(matrix), .width = width, .column_stride = sizeof(Real)};
  for (int row = span.begin; row < span.end; ++row) {
    list.rows[row] = reinterpret_cast<Byte*>(matrix + row * pitch);
  }
  return list;
}

/// Packed rows, with the zeros that make them whole vectors.
template <class Real>
cpu::RowSegments packed_segments(const cpu::TileKernels<Real>& kernels, const Real* packed,
                                 int width) {
  const int64_t stride = cpu::packed_pitch(width) * int64_t{sizeof(Real)};
  cpu::RowSegments rows{.segments = {},
                        .row_stride = stride,
                        .format = {detail::dtype_of(packed),
                                   static_cast<int>(round_up(width, kernels.lanes)), sizeof(Real)}};
  for (int segment = 0; segment < std::ssize(rows.segments); ++segment) {
    rows.segments[segment] =
        reinterpret_cast<const std::byte*>(packed) + segment * cpu::segment_keys * stride;
  }
  return rows;
}

template <class Real>
void to_strip(const cpu::TileKernels<Real>& kernels, const cpu::DecodeTile<Real>& tile,
              Real* strip) {
  kernels.load_strip(
      matrix_rows<const std::byte>(tile.data, cpu::tile_keys, {0, tile.rows}, cpu::tile_keys), 1,
      strip);
}

template <class Real>
void to_rows(const cpu::TileKernels<Real>& kernels, const Real* strip,
             const cpu::DecodeTile<Real>& tile) {
  kernels.store_strip(
      strip, matrix_rows<std::byte>(tile.data, cpu::tile_keys, {0, tile.rows}, cpu::tile_keys));
}

}  // namespace regard
