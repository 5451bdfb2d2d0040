// The integer product. Codes that share their scales are summed exactly, and those sums join the
// totals in the order of the inputs. So the bits depend neither on the kernel nor on its other
// rows.
#pragma once

#include "cpu/integers/dots.h"
#include "cpu/integers/prefetch.h"
#include "cpu/integers/totals.h"

namespace regard::cpu {

/// A format's block with its codes as the ISA's dot product takes them.
template <class Isa, class Stored>
struct AsStored : Stored {
  static constexpr bool centred = is_centred<Isa>(Stored::codes.largest);
  static constexpr Scaling scaling = Stored::codes.scaling;
  static constexpr Dot dot = dot_for<Isa>(Stored::codes.largest, Stored::codes.sensitive);
  static constexpr int zero = Stored::codes.zero - (centred ? 128 : 0);
  static constexpr int block_bytes =
      Stored::format.bytes(segment_elements) * panel_columns / segment_blocks;

  REGARD_INLINE AsStored(Fields<Isa> segment, int block) : Stored{segment, block} {}
  REGARD_INLINE Bits<Isa> step(int i) const { return Stored::step(i) ^ (centred ? 0x80808080 : 0); }
};

/// The same after `widen`: a byte for each code, and then two words with the block's scales or
/// offset. Where a segment has one scale, this is the layout of int8.
template <class Isa, Scaling How, Dot Kind>
struct Widened {
  static constexpr Scaling scaling = How;
  static constexpr Dot dot = Kind;
  static constexpr int block_bytes = 0;  // To prefetch.
  static constexpr int stride = block_elements + (How == Scaling::segment ? 0 : 8);
  Fields<Isa> fields;

  REGARD_INLINE Widened(Fields<Isa> segment, int block)
      : fields(segment.from(4 + block * stride)) {}
  REGARD_INLINE Bits<Isa> step(int i) const { return fields.word(4 * i); }
  REGARD_INLINE Vec<Isa> scale(int half) const { return fields.floats(block_elements + 4 * half); }
  REGARD_INLINE Bits<Isa> scale() const { return fields.word(block_elements); }
  REGARD_INLINE auto offset() const {
    if constexpr (How == Scaling::nested) {
      return fields.word(block_elements + 4);
    } else {
      return scale(1);
    }
  }
};

template <class Isa, class Block>
void widen_segment(const WeightSegment& from, std::byte* to) {
  constexpr Scaling how = Block::scaling;
  constexpr int stride = Widened<Isa, how, Block::dot>::stride;
  for (int column = 0; column < widest_columns; column += Isa::lanes) {
    const Fields<Isa> segment{from.data + column / panel_columns * from.panel_stride,
                              column % panel_columns};
    std::byte* first = to + column / panel_columns * widened_panel_bytes + segment.output * 4;
    const auto put = [&](int byte, auto vector) __attribute__((always_inline)) {
      std::memcpy(first + byte * panel_columns, &vector, sizeof vector);
    };
    if constexpr (how == Scaling::segment || how == Scaling::nested) put(0, segment.word(0));
    for (int number = 0, blocks = from.blocks; number < blocks; ++number) {
      const Block block(segment, number);
      const int at = 4 + number * stride;
      Bits<Isa> steps[block_steps];
      REGARD_UNROLL
      for (int i = 0; i < block_steps; ++i) steps[i] = block.step(i);
      REGARD_UNROLL
      for (int i = 0; i < block_steps; ++i) put(at + 4 * i, steps[i]);
      if constexpr (how == Scaling::nested) {
        put(at + block_elements, block.scale());
      } else if constexpr (how != Scaling::segment) {
        put(at + block_elements, block.scale(0));
      }
      if constexpr (how == Scaling::half_block) put(at + block_elements + 4, block.scale(1));
      if constexpr (how == Scaling::nested || how == Scaling::affine) {
        put(at + block_elements + 4, block.offset());
      }
    }
  }
}

template <class Isa, class Block, int Rows, int Vectors>
class IntegerTile {
 public:
  static constexpr int width = Vectors * Isa::lanes;

  REGARD_INLINE IntegerTile(const IntegerProduct& product, int row, int column)
      : a_(product.a + row),
        b_(product.b.data + column / panel_columns * product.b.panel_stride),
        panel_stride_(product.b.panel_stride),
        output_(width % panel_columns == 0 ? 0 : column % panel_columns),
        totals_(product.totals + row * widest_columns + column) {}

  REGARD_INLINE void run(int blocks, SegmentPrefetcher<Isa>& prefetcher,
                         RowPrefetcher<Isa, Rows>& rows) const {
    // Few rows keep pace with their own reading. Many spread it over several tiles.
    constexpr int ahead =
        Block::block_bytes == 0 ? 2 * cache_line : Block::block_bytes * width / widest_columns;
    Sums sums;
    if constexpr (how == Scaling::segment || how == Scaling::nested) {
      Dots::each([&](int row, int v) __attribute__((always_inline)) {
        sums[row][v] =
            how == Scaling::segment && Block::dot != Dot::bounded ? term(row, 0) : Bits<Isa>{};
      });
    }
    REGARD_PRAGMA(GCC unroll 1)
    for (int block = 0; block < blocks; ++block) {
      prefetcher.template advance<ahead>();
      if constexpr (Block::block_bytes == 0) rows.advance();
      if constexpr (how == Scaling::segment) {
        add<block_steps>(block, 0, sums);
      } else if constexpr (how == Scaling::nested) {
        add_nested(block, sums);
      } else {
        add_scaled<0>(block);
        if constexpr (how == Scaling::half_block) add_scaled<1>(block);
      }
    }
    if constexpr (how == Scaling::segment || how == Scaling::nested) {
      add_to_totals(sums, 0,
                    [&](int v) __attribute__((always_inline)) { return segment(v).floats(0); });
    }
  }

 private:
  static constexpr Scaling how = Block::scaling;
  using Dots = DotBlock<Isa, Block::dot, Rows, Vectors>;
  using Sums = typename Dots::Sums;

  REGARD_INLINE Fields<Isa> segment(int v) const {
    return {b_ + v * Isa::lanes / panel_columns * panel_stride_,
            output_ + v * Isa::lanes % panel_columns};
  }
  REGARD_INLINE Bits<Isa> term(int row, int index) const {
    return broadcast_word<Isa>(&a_[row].terms[index]);
  }

  template <int Steps>
  REGARD_INLINE void add(int block, int first, Sums& sums) const {
    Dots::template add<Steps>(
        [&](int v, int step)
            __attribute__((always_inline)) { return Block(segment(v), block).step(first + step); },
        a_, block * block_steps + first, sums);
  }

  REGARD_INLINE void add_nested(int block, Sums& sums) const {
    Sums own{};
    add<block_steps>(block, 0, own);
    Dots::each([&](int row, int v) __attribute__((always_inline)) {
      const Block weights(segment(v), block);
      sums[row][v] += Dots::times(own[row][v], weights.scale()) +
                      Dots::small_product(weights.offset(), term(row, block));
    });
  }

  template <int Half>
  REGARD_INLINE void add_scaled(int block) const {
    constexpr int parts = how == Scaling::half_block ? 2 : 1;
    const auto start = [&](int row) __attribute__((always_inline)) {
      return how == Scaling::affine || Block::dot == Dot::bounded ? Bits<Isa>{}
                                                                  : term(row, block * parts + Half);
    };
    Sums sums;
    Dots::each([&](int row, int v) __attribute__((always_inline)) {
      sums[row][v] = Block::dot == Dot::four_bits ? Bits<Isa>{} : start(row);
    });
    add<block_steps / parts>(block, Half * block_steps / parts, sums);
    if constexpr (Block::dot == Dot::four_bits) {
      Dots::each([&](int row, int v) __attribute__((always_inline)) {
        sums[row][v] = Dots::times(sums[row][v], Bits<Isa>{} + 1) + start(row);
      });
    }
    add_to_totals(sums, block, [&](int v) __attribute__((always_inline)) {
      return Block(segment(v), block).scale(Half);
    });
  }

  template <class Scale>
  REGARD_INLINE void add_to_totals(const Sums& sums, int block, const Scale& scale_of) const {
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec<Isa> scale = scale_of(v);
      Vec<Isa> offset{};
      if constexpr (how == Scaling::affine) offset = Block(segment(v), block).offset();
      REGARD_UNROLL
      for (int row = 0; row < Rows; ++row) {
        float* at = totals_ + row * widest_columns + v * Isa::lanes;
        Vec<Isa> total =
            Isa::fma(to_floats<Isa>(sums[row][v]), scale * a_[row].scales[block], load<Isa>(at));
        if constexpr (how == Scaling::affine)
          total = Isa::fma(offset, from_bits<Isa>(term(row, block)), total);
        store<Isa>(total, at);
      }
    }
  }

  const QuantisedSegment* a_;
  const std::byte* b_;
  int64_t panel_stride_;
  int output_;
  float* totals_;
};

template <class Isa, class Block, int Rows, int Vectors>
[[gnu::noinline]] void multiply_rows(const IntegerProduct& product, int first, int end) {
  using Tile = IntegerTile<Isa, Block, Rows, Vectors>;
  const IntegerProduct own = product;  // A copy that the stores cannot alias.
  SegmentPrefetcher<Isa> prefetcher(own, first == 0);
  for (int row = first; row < end; row += Rows) {
    if (own.start != nullptr) start_totals<Isa>(own.start, Rows, own.totals + row * widest_columns);
    RowPrefetcher<Isa, Rows> rows(own, row);
    REGARD_PRAGMA(GCC unroll 1)
    for (int column = 0; column < widest_columns; column += Tile::width) {
      Tile(own, row, column).run(own.b.blocks, prefetcher, rows);
    }
    if constexpr (Block::block_bytes == 0) rows.finish();
    if (row < own.destination.rows)
      store_totals<Isa>(own.totals, row, row + Rows, product.destination);
  }
  prefetcher.finish();
}

/// Takes `Rows` rows at a time, and then half as many.
template <class Isa, class Block, int Rows, int Vectors>
void multiply_integers(const IntegerProduct& product) {
  const int whole = product.rows / Rows * Rows;
  if (whole > 0) multiply_rows<Isa, Block, Rows, Vectors>(product, 0, whole);
  if (whole < product.rows)
    multiply_rows<Isa, Block, Rows / 2, Vectors>(product, whole, product.rows);
}

}  // namespace regard::cpu
