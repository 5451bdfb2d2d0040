#include "cache/token_copy.h"

#include "base/limits.h"
#include "base/threads/parallel.h"
#include "cpu/path.h"

namespace regard {

void copy_row(const cpu::Kernels<float>& kernels, const std::byte* from,
              const cpu::RowLayout& source, std::byte* to, const cpu::RowLayout& target) {
  if (source.dtype == target.dtype && source.column_stride == target.column_stride) {
    std::copy_n(from, target.bytes(), to);  // One of them is a page's, and so contiguous.
    return;
  }
  float row[max_head_dim];
  if (source.dtype == DType::int8) {
    for (int column = 0; column < source.width; ++column) {
      row[column] = dequantise(from, source.width, source.group_shift, column);
    }
    std::fill(row + source.width, row + round_up(source.width, cpu::max_lanes), 0);
  } else {
    kernels.load_row(from, source, row);
  }
  if (target.dtype == DType::int8) {
    quantise(std::span(row, target.width), target.group_shift, to);
  } else {
    kernels.store_rows(row, {.begin = 0, .end = 1}, 1, false, {to, 0, target});
  }
}

namespace {

/// Copies to the pages from ConstViews, and from the pages to Views.
template <class AnyView>
void copy_tokens(const PageStore& store, const CachedSequence& sequence, int64_t layer,
                 int64_t first, const AnyView& k, const AnyView& v, Executor& executor) {
  const auto& kernels = cpu::active_kernels<float>();
  const int64_t heads = k.shape()[0];
  const int64_t tokens = k.shape()[1];
  const Dims rows{heads, tokens};
  const cpu::RowLayout formats[] = {row_format(k), row_format(v)};
  run_rows(executor, heads * tokens, element_count(k.shape()) + element_count(v.shape()),
           [&](int64_t row) {
             const int64_t token = first + row % tokens;
             for (const Side side : both_sides) {
               std::byte* stored = store.row(sequence, side, layer, row / tokens, token);
               const cpu::RowLayout& stored_format = store.format(side);
               auto* given = row_address(side == Side::keys ? k : v, rows, row);
               const cpu::RowLayout& given_format = formats[static_cast<int>(side)];
               if constexpr (std::is_same_v<AnyView, View>) {
                 copy_row(kernels, stored, stored_format, given, given_format);
               } else {
                 copy_row(kernels, given, given_format, stored, stored_format);
               }
             }
           });
}

}  // namespace

int64_t check_tokens(const Checker& check, const PageStore& store, const ConstView& k,
                     const ConstView& v) {
  const KVCacheOptions& options = store.options();
  check.well_formed("k", k);
  check.well_formed("v", v);
  check.floating("k", k);
  check.floating("v", v);
  if (k.rank() != 3 || k.shape()[0] != options.kv_heads || k.shape()[2] != options.head_dim) {
    check.refuse("k has shape ", k.shape(), ", expected (kv_heads, tokens, head_dim) = (",
                 options.kv_heads, ", n, ", options.head_dim, ")");
  }
  check.shape("v", v, {options.kv_heads, k.shape()[1], *options.value_dim});

  return k.shape()[1];
}

void write_tokens(const PageStore& store, const CachedSequence& sequence, int64_t layer,
                  int64_t first, const ConstView& k, const ConstView& v, Executor& executor) {
  copy_tokens(store, sequence, layer, first, k, v, executor);
}

void read_tokens(const PageStore& store, const CachedSequence& sequence, int64_t layer,
                 const View& k, const View& v, Executor& executor) {
  copy_tokens(store, sequence, layer, 0, k, v, executor);
}

}  // namespace regard
