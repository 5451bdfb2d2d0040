#pragma once

#include "regard/kv_cache.h"
#include "support/tensor.h"

namespace regard::test {

/// One layer's keys and values, (Hkv, n, width).
struct Tokens {
  Tensor k, v;

  int64_t length() const { return k.shape()[1]; }
  bool operator==(const Tokens& other) const {
    return identical(k.values(), other.k.values()) && identical(v.values(), other.v.values());
  }
};

template <class Fill>
Tokens make_tokens(const KVCache& cache, int64_t count, const Fill& fill,
                   DType dtype = DType::float32) {
  const KVCacheOptions& options = cache.options();
  return {.k = Tensor(dtype, {options.kv_heads, count, options.head_dim}, fill),
          .v = Tensor(dtype, {options.kv_heads, count, *options.value_dim}, fill)};
}

inline Tensor batch_of_one(const Tensor& tensor) {
  return {tensor.dtype(), concat({1}, tensor.shape()), tensor.values()};
}

inline Tokens read_all(const KVCache& cache, int64_t sequence, int64_t layer = 0) {
  Tokens tokens = make_tokens(cache, cache.length(sequence, layer), 77.0);
  cache.read(sequence, tokens.k, tokens.v, layer);
  return tokens;
}

/// Appends normal numbers to every layer.
inline void extend(KVCache& cache, int64_t sequence, int64_t count, Random& random) {
  for (int64_t layer = 0; layer < cache.options().layers; ++layer) {
    const Tokens tokens = make_tokens(cache, count, [&] { return random.normal(); });
    cache.append(sequence, tokens.k, tokens.v, layer);
  }
}

constexpr DType stored_types[] = {DType::float32, DType::bfloat16, DType::float16, DType::int8};

}  // namespace regard::test
