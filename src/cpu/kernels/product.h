// The one matrix product: elements of A are broadcast from where they lie, rows of B are vectors,
// and a block of C stays in registers.
#pragma once

#include "cpu/kernels/vectors.h"

namespace regard::cpu {

/// C[row][lane] = keep[lane] · C[row][lane] + Σ_step A(row, step) · B[step][lane].
/// With a null `keep`, C is only written. There is at least one step.
template <class Isa>
struct Product {
  const Real<Isa>* a;
  std::ptrdiff_t a_pitch;
  const Real<Isa>* b;
  Real<Isa>* c;
  const Real<Isa>* keep;
  int rows;
  int steps;
  int vectors;
  FetchQueue& fetch;
  int fetch_rows;            // How many of its rows to fetch meanwhile.
  std::ptrdiff_t pitch = 0;  // Of B and C, unless they are strips.
};

enum class Layout : std::uint8_t {
  by_rows,   // A(row, step) is a[row · a_pitch + step]. B and C are strips.
  by_steps,  // A(row, step) is a[step · a_pitch + row]. B and C are strips.
  all_rows,  // A is by rows, and so are B and C: channels fill the lanes.
};

/// A longer sum over channels is cut into parts, which bounds its rounding error and keeps the part
/// of the queries in use within L1.
constexpr int longest_sum = 128;

template <class Isa>
struct FusedMultiplyAdd {
  static constexpr int products = 1;
  REGARD_INLINE static Vec<Isa> start(Vec<Isa> a, Vec<Isa> b) { return a * b; }
  REGARD_INLINE static Vec<Isa> apply(Vec<Isa> a, Vec<Isa> b, Vec<Isa> c) {
    return Isa::fma(a, b, c);
  }
};

/// A(row, step) is data[row · row_stride + step · step_stride].
template <class Isa>
struct Broadcasts {
  const Real<Isa>* data;
  std::ptrdiff_t row_stride;
  std::ptrdiff_t step_stride;
};

/// sums[row][v] = Σ_step A(row, step) · load_vector(b + step · pitch, v). The first step sets the
/// sums: clearing them first cost 4% on Zen 3.
template <class Isa, class Step, class Element, class Load, int Rows, int Vectors, class Fetch>
REGARD_INLINE void sum_in_registers(Broadcasts<Isa> a, const Element* b, std::ptrdiff_t pitch,
                                    int steps, const Load& load_vector,
                                    Vec<Isa> (&sums)[Rows][Vectors], Fetch fetch_line) {
  const auto step = [&]<bool First>() __attribute__((always_inline)) {
    Vec<Isa> lanes[Vectors];
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) lanes[v] = load_vector(b, v);
    REGARD_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec<Isa> element = Isa::broadcast(a.data[row * a.row_stride]);
      REGARD_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[row][v] =
            First ? Step::start(element, lanes[v]) : Step::apply(element, lanes[v], sums[row][v]);
      }
    }
    fetch_line();
    a.data += a.step_stride;
    b += pitch;
  };
  const Element* const end = b + steps * pitch;
  step.template operator()<true>();
  REGARD_PRAGMA(GCC unroll 2)
  while (b != end) step.template operator()<false>();
}

/// Fetches a cache line at each step of a register block. A burst of as many would stall the block.
template <class Isa>
struct LineFetcher {
  std::uintptr_t address;
  std::uintptr_t stride;

  REGARD_INLINE void operator()() {
    __builtin_prefetch(std::bit_cast<const void*>(address), 0, 2);
    address += stride;
  }
};

/// Fetches up to `count` short rows now, and gives the next piece of a long one for `steps` steps.
template <class Isa>
REGARD_INLINE LineFetcher<Isa> fetch_rows(FetchQueue& queue, int count, int steps) {
  for (; queue.fetched < queue.count; ++queue.fetched) {
    FetchQueue::Row& row = queue.rows[queue.fetched];
    if (row.bytes > FetchQueue::short_row) {
      const int64_t bytes = std::min<int64_t>(row.bytes, steps * cache_line);
      const LineFetcher<Isa> piece{reinterpret_cast<std::uintptr_t>(row.data),
                                   static_cast<unsigned>(bytes) / static_cast<unsigned>(steps)};
      row = {row.data + bytes, row.bytes - bytes};
      queue.fetched += row.bytes == 0 ? 1 : 0;
      return piece;
    }
    if (count-- == 0) break;
    for (int64_t offset = 0; offset < row.bytes; offset += cache_line) {
      __builtin_prefetch(row.data + offset, 0, 2);
    }
    __builtin_prefetch(row.data + row.bytes - 1, 0, 2);
  }
  return {reinterpret_cast<std::uintptr_t>(&queue), 0};
}

template <class Isa, class Step, Layout Order, int Rows, int Vectors>
REGARD_INLINE void multiply_block(const Product<Isa>& product, int first_row, int rows_to_fetch) {
  const std::ptrdiff_t row_stride = Order == Layout::by_steps ? 1 : product.a_pitch;
  const std::ptrdiff_t step_stride = Order == Layout::by_steps ? product.a_pitch : 1;
  const std::ptrdiff_t pitch = Order == Layout::all_rows ? product.pitch : strip_rows<Isa>;
  const auto load_vector = [](const Real<Isa>* step, int v) __attribute__((always_inline)) {
    return load<Isa>(step + v * Isa::lanes);
  };
  // The sums join C only at the end, so rounding errors grow with the number of tiles and not of
  // keys.
  Vec<Isa> sums[Rows][Vectors];
  sum_in_registers<Isa, Step>({product.a + first_row * row_stride, row_stride, step_stride},
                              product.b, pitch, product.steps, load_vector, sums,
                              fetch_rows<Isa>(product.fetch, rows_to_fetch, product.steps));

  Real<Isa>* c = product.c + first_row * pitch;
  if (product.keep != nullptr) {
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec<Isa> keep = load<Isa>(product.keep + v * Isa::lanes);
      REGARD_UNROLL
      for (int row = 0; row < Rows; ++row) {
        sums[row][v] = Isa::fma(keep, load<Isa>(c + row * pitch + v * Isa::lanes), sums[row][v]);
      }
    }
  }
  REGARD_UNROLL
  for (int row = 0; row < Rows; ++row) {
    REGARD_UNROLL
    for (int v = 0; v < Vectors; ++v) store<Isa>(sums[row][v], c + row * pitch + v * Isa::lanes);
  }
}

/// The order of each sum is the same whatever block its element falls in.
template <class Isa, class Step, Layout Order>
void multiply(const Product<Isa>& arguments) {
  with_constant<Isa::strip_vectors>(arguments.vectors, [&]<int Vectors>() {
    constexpr int block_rows = std::min(Isa::accumulators / Vectors, 8);
    const Product<Isa> product = arguments;  // A copy that the stores to C cannot alias.
    const int per_block =
        static_cast<int>(ceil_div(product.fetch_rows, std::max(product.rows / block_rows, 1)));
    int row = 0;
    for (; row + block_rows <= product.rows; row += block_rows) {
      multiply_block<Isa, Step, Order, block_rows, Vectors>(product, row, per_block);
    }
    with_constant<block_rows - 1>(product.rows - row, [&]<int Rows>() {
      multiply_block<Isa, Step, Order, Rows, Vectors>(arguments, row, 0);
    });
  });
}

/// scores = keys·queries
template <class Isa, class Step>
void multiply_keys(const Real<Isa>* queries, const KeyPanel<Real<Isa>>& keys,
                   const Tile<Real<Isa>>& scores, FetchQueue& fetch) {
  Real<Isa> ones[strip_rows<Isa>];
  std::fill_n(ones, strip_rows<Isa>, 1);
  for (int first = 0; first < keys.width; first += longest_sum) {
    multiply<Isa, Step, Layout::by_rows>({.a = keys.data + scores.keys.begin * keys.pitch + first,
                                          .a_pitch = keys.pitch,
                                          .b = queries + first * strip_rows<Isa>,
                                          .c = scores.data + scores.keys.begin * strip_rows<Isa>,
                                          .keep = first == 0 ? nullptr : ones,
                                          .rows = scores.keys.size(),
                                          .steps = std::min(longest_sum, keys.width - first),
                                          .vectors = scores.vectors,
                                          .fetch = fetch,
                                          .fetch_rows = (fetch.count - fetch.fetched) / 2});
  }
}

/// out = out · rescale + values·weights, over the packed rows `weights.keys`.
template <class Isa, class Step>
void multiply_values(const Tile<Real<Isa>>& weights, const Real<Isa>* values, int value_dim,
                     const Real<Isa>* rescale, Real<Isa>* out, FetchQueue& fetch) {
  const std::ptrdiff_t pitch = packed_pitch(value_dim);
  multiply<Isa, Step, Layout::by_steps>({.a = values + weights.keys.begin * pitch,
                                         .a_pitch = pitch,
                                         .b = weights.data + weights.keys.begin * strip_rows<Isa>,
                                         .c = out,
                                         .keep = rescale,
                                         .rows = value_dim,
                                         .steps = weights.keys.size(),
                                         .vectors = weights.vectors,
                                         .fetch = fetch,
                                         .fetch_rows = fetch.count - fetch.fetched});
}

template <class Isa, class Step>
void multiply_queries(const QuerySum<Real<Isa>>& sum, FetchQueue& fetch) {
  const std::ptrdiff_t pitch = packed_pitch(sum.width);
  // Panels of even width: a last one of a single vector would be slow.
  const auto vectors = static_cast<int>(ceil_div(sum.width, Isa::lanes));
  const auto panels = static_cast<int>(ceil_div(vectors, Isa::strip_vectors));
  for (int panel = 0; panel < panels; ++panel) {
    const int first = vectors * panel / panels;
    multiply<Isa, Step, Layout::all_rows>(
        {.a = sum.wide + sum.keys.begin * sum.wide_pitch,
         .a_pitch = sum.wide_pitch,
         .b = sum.rows + first * Isa::lanes,
         .c = sum.out + sum.keys.begin * pitch + first * Isa::lanes,
         .keep = nullptr,
         .rows = sum.keys.size(),
         .steps = sum.steps,
         .vectors = vectors * (panel + 1) / panels - first,
         .fetch = fetch,
         .fetch_rows = (fetch.count - fetch.fetched) / (panels - panel),
         .pitch = pitch});
  }
}

}  // namespace regard::cpu
