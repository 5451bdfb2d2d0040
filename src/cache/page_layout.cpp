#include "cache/page_layout.h"

#include "base/limits.h"

namespace regard {

void check_options(const Checker& check, const KVCacheOptions& options) {
  // Together these keep a page's size within 63 bits.
  check.in_range("layers", options.layers, 1, 1 << 12);
  check.in_range("kv_heads", options.kv_heads, 1, 1 << 16);
  check.in_range("page_size", options.page_size, 1, 1 << 16);
  check.in_range("head_dim", options.head_dim, 1, max_head_dim);
  check.in_range("value_dim", options.value_dim.value_or(1), 1, max_head_dim);
  const DType dtype = options.dtype;
  if (dtype != DType::int8 && (!is_floating(dtype) || dtype == DType::float64)) {
    check.refuse("dtype is ", dtype, ", expected float32, bfloat16, float16 or int8");
  }
  if (options.max_bytes.value_or(0) < 0) {
    check.refuse("max_bytes is ", *options.max_bytes, ", expected 0 or more");
  }
  if (!options.windows.empty() && std::ssize(options.windows) != options.layers) {
    check.refuse("windows has ", options.windows.size(), " entries, expected one for each of the ",
                 options.layers, " layers");
  }
  for (const int64_t window : options.windows) check.in_range("a window", window, 0, max_length);
}

PageLayout::PageLayout(const KVCacheOptions& options, int64_t layers)
    : layers_(layers), kv_heads_(options.kv_heads), page_size_(options.page_size) {
  const DType dtype = options.dtype;
  int64_t offset = 0;
  for (const Side side : both_sides) {
    const auto width = static_cast<int>(
        side == Side::keys ? options.head_dim : options.value_dim.value_or(options.head_dim));
    const cpu::RowLayout format{dtype, width, size_of(dtype), group_shift(side)};
    const int64_t bytes = layers * kv_heads_ * page_size_ * format.bytes();
    parts_[static_cast<int>(side)] = {format, offset, bytes};
    offset += bytes;
  }
}

ConstView PageLayout::layer_view(Side side) const {
  const cpu::RowLayout& format = part(side).format;
  const int64_t row = format.bytes() / size_of(format.dtype);
  return {nullptr, format.dtype, {kv_heads_, page_size_, format.width}, {page_size_ * row, row, 1}};
}

}  // namespace regard
