#pragma once

#include <numeric>

#include "support/packed.h"

namespace regard::test {

/// The keys and values of a packed batch, in shuffled pages whose unused slots hold NaN.
struct Pages {
  Pages(const Packed& packed, int64_t size, Random& random) {
    const Sizes& n = packed.sizes;
    const auto count = std::ssize(packed.sequences);
    int64_t width = 1;
    for (const Case& one : packed.sequences)
      width = std::max(width, ceil_div(one.k.shape()[2], size));
    std::vector<int64_t> ids(count * width);
    std::iota(ids.begin(), ids.end(), 0);
    for (int64_t& id : ids) std::swap(id, ids[random.between(0, count * width - 1)]);

    k = Tensor(packed.dtype, {count * width, n.kv_heads, size, n.head_dim}, nan);
    v = Tensor(packed.dtype, {count * width, size, n.kv_heads, n.value_dim}, nan).transposed(1, 2);
    table = Tensor(DType::int32, {count, width}, -1);
    lengths = Tensor(DType::int64, {count});
    for (int64_t index = 0; index < count; ++index) {
      const Case& one = packed.sequences[index];
      const int64_t length = one.k.shape()[2];
      lengths.set({index}, static_cast<double>(length));
      for (int64_t first = 0; first < length; first += size) {
        const int64_t id = ids[index * width + first / size];
        const int64_t rows = std::min(size, length - first);
        table.set({index, first / size}, static_cast<double>(id));
        k.narrowed(0, id, 1).narrowed(2, 0, rows).assign(one.k.narrowed(2, first, rows).values());
        v.narrowed(0, id, 1).narrowed(2, 0, rows).assign(one.v.narrowed(2, first, rows).values());
      }
    }
  }

  KeyPages views(int device = host_device) const {
    return {k.view().on(device), v.view().on(device), table.view().on(device),
            lengths.view().on(device)};
  }

  Tensor k{DType::float32, {}}, v = k, table = k, lengths = k;
};

}  // namespace regard::test
