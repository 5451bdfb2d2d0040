// The linear layers' product: the register block, with weights in panels as its vectors.
#pragma once

#include "cpu/products/register_block.h"

namespace regard::cpu {

/// Six rows take the fewest loads for each product that 16 registers allow, and fill 32 too.
template <class Isa>
constexpr int register_rows = Isa::accumulators >= 12 ? 6 : 4;

template <class Isa, class Element, int Rows>
struct PanelBlock {
  /// Fewer rows take more columns, so that there are always enough sums in flight.
  static constexpr int vectors = std::min<int>(widest_columns / Isa::lanes,
                                               std::bit_floor(unsigned{Isa::accumulators / Rows}));
  static constexpr int width = vectors * Isa::lanes;
  using Sums = Vec<Isa>[Rows][vectors];

  REGARD_INLINE static void sum(const PanelProduct& product, int row, int column, Sums& sums) {
    const PanelLayout panels{panel_columns, product.b_panel_stride};
    const auto load_vector = [&](const Element* step, int v) __attribute__((always_inline)) {
      const Element* address = step + panels.at(0, v * Isa::lanes);
      // With few rows, the time goes on reading the weights.
      if constexpr (prefetches_each_vector<Isa> && Rows < register_rows<Isa>) {
        prefetch_to_l2<Isa>(reinterpret_cast<std::uintptr_t>(address) +
                            steps_ahead * sizeof(Vec<Isa>));
      }
      return RowAccess<Isa, Element>::load_whole(reinterpret_cast<const std::byte*>(address), 0);
    };
    sum_in_registers<Isa, FusedMultiplyAdd<Isa>>(
        {product.a + row * product.a_pitch, product.a_pitch, 1},
        reinterpret_cast<const Element*>(product.b) + panels.at(0, column), panel_columns,
        product.steps, load_vector, sums, [] {});
  }

  /// Calls `visit(sum, offset)` with each sum's place in `layout`, from the block's corner.
  template <class Visit>
  REGARD_INLINE static void each(Sums& sums, const PanelLayout layout, const Visit& visit) {
    REGARD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      REGARD_UNROLL
      for (int v = 0; v < vectors; ++v) visit(sums[r][v], layout.at(r, v * Isa::lanes));
    }
  }

  REGARD_INLINE static void add(Sums& sums, const float* corner, const PanelLayout& layout) {
    each(sums, layout, [&](Vec<Isa>& sum, int64_t at) { sum += load<Isa>(corner + at); });
  }

  REGARD_INLINE static void put(Sums& sums, float* corner, const PanelLayout& layout) {
    each(sums, layout, [&](Vec<Isa>& sum, int64_t at) { store<Isa>(sum, corner + at); });
  }

  [[gnu::noinline]] static void run(const PanelProduct& product, int row, int column) {
    float* c = product.c + product.c_layout.at(row, column);
    Sums sums;
    sum(product, row, column, sums);
    if (product.bias != nullptr) add(sums, product.bias + column, {0});
    if (column + width > product.columns) {
      float edge[Rows * width];
      put(sums, edge, {width});
      return put_edge(product, row, column, edge);
    }
    if (product.addend != nullptr) {
      add(sums, product.addend + product.addend_layout.at(row, column), product.addend_layout);
    }
    put(sums, c, product.c_layout);
  }

  [[gnu::noinline]] static void put_edge(const PanelProduct& product, int row, int first,
                                         const float* edge) {
    for (int r = row; r < row + Rows; ++r, edge += width) {
      for (int column = first; column < product.columns; column += Isa::lanes) {
        const RowAccess<Isa, float> part({DType::float32, product.columns - column, sizeof(float)});
        Vec<Isa> sum = load<Isa>(edge + column - first);
        if (product.addend != nullptr) {
          const float* addend = product.addend + product.addend_layout.at(r, column);
          sum += part.load(reinterpret_cast<const std::byte*>(addend), 0);
        }
        part.store(sum, reinterpret_cast<std::byte*>(product.c + product.c_layout.at(r, column)),
                   0);
      }
    }
  }
};

/// A few rows of A stay in L1 while B streams past them. The order of each sum is the same
/// whatever block its element falls in.
template <class Isa, class Element>
void multiply_panels(const PanelProduct& product) {
  for (int row = 0; row < product.rows; row += register_rows<Isa>) {
    with_constant<register_rows<Isa>>(
        std::min(register_rows<Isa>, product.rows - row), [&]<int Rows>() {
          using Block = PanelBlock<Isa, Element, Rows>;
          for (int column = 0; column < product.columns; column += Block::width) {
            Block::run(product, row, column);
          }
        });
  }
}

template <class Isa, class Element>
void widen_run(const std::byte* from, int64_t count, float* to) {
  for (int64_t index = 0; index < count; index += Isa::lanes) {
    store<Isa>(RowAccess<Isa, Element>::load_whole(from, index), to + index);
  }
}

template <class Isa, class Element>
constexpr PanelProducts panel_products{
    .register_rows = register_rows<Isa>,
    .multiply = multiply_panels<Isa, Element>,
    .widen = std::is_same_v<Element, float> ? nullptr : widen_run<Isa, Element>};

template <class Isa>
void transpose_square(const float* from, int64_t from_pitch, float* to, int64_t to_pitch) {
  for (int row = 0; row < panel_columns; row += Isa::lanes) {
    for (int column = 0; column < panel_columns; column += Isa::lanes) {
      Vec<Isa> block[Isa::lanes];
      REGARD_UNROLL
      for (int i = 0; i < Isa::lanes; ++i) {
        block[i] = load<Isa>(from + (row + i) * from_pitch + column);
      }
      Isa::transpose(block);
      REGARD_UNROLL
      for (int i = 0; i < Isa::lanes; ++i) store<Isa>(block[i], to + (column + i) * to_pitch + row);
    }
  }
}

}  // namespace regard::cpu
