#include "c/boundary.h"

using regard::KVCache;
using regard::c::GivenExecutor;
using regard::c::guarded;
using regard::c::Reader;

regard_cache* regard::c::new_cache(const Reader& read, const regard_cache_options& given,
                                   KVCacheOptions sizes) {
  sizes.dtype = read.dtype("the cache", given.dtype);
  sizes.max_bytes = unless_zero(given.max_bytes);
  if (given.page_size != 0) sizes.page_size = given.page_size;
  return new regard_cache{KVCache(sizes)};
}

regard_status regard_cache_create(const regard_cache_options* options, regard_cache** cache) {
  return guarded(__func__, [&](const Reader& read) {
    regard_cache*& result = read.required("cache", cache);
    const regard_cache_options given = read.whole("options", &read.required("options", options));
    regard::KVCacheOptions own{.layers = given.layers,
                               .kv_heads = given.kv_heads,
                               .head_dim = given.head_dim,
                               .value_dim = regard::c::unless_zero(given.value_dim)};
    if (given.windows != nullptr) {
      const auto windows =
          read.integers("windows", given.windows, std::max<int64_t>(given.layers, 0));
      own.windows.assign(windows.begin(), windows.end());
    }
    result = regard::c::new_cache(read, given, own);
  });
}

regard_status regard_cache_load(const char* path, regard_cache** cache) {
  return guarded(__func__, [&](const Reader& read) {
    regard_cache*& result = read.required("cache", cache);
    result = new regard_cache{KVCache::load(read.path(path))};
  });
}

regard_status regard_cache_save(const regard_cache* cache, const char* path) {
  return guarded(__func__, [&](const Reader& read) {
    read.required("cache", cache).cache.save(read.path(path));
  });
}

void regard_cache_destroy(regard_cache* cache) {
  delete cache;
}

regard_status regard_cache_new_sequence(regard_cache* cache, int64_t* sequence) {
  return guarded(__func__, [&](const Reader& read) {
    int64_t& result = read.required("sequence", sequence);
    result = read.required("cache", cache).cache.new_sequence();
  });
}

regard_status regard_cache_fork(regard_cache* cache, int64_t sequence, int64_t* copy) {
  return guarded(__func__, [&](const Reader& read) {
    int64_t& result = read.required("copy", copy);
    result = read.required("cache", cache).cache.fork(sequence);
  });
}

regard_status regard_cache_truncate(regard_cache* cache, int64_t sequence, int64_t length) {
  return guarded(__func__, [&](const Reader& read) {
    read.required("cache", cache).cache.truncate(sequence, length);
  });
}

regard_status regard_cache_release(regard_cache* cache, int64_t sequence) {
  return guarded(
      __func__, [&](const Reader& read) { read.required("cache", cache).cache.release(sequence); });
}

regard_status regard_cache_length(const regard_cache* cache, int64_t sequence, int64_t layer,
                                  int64_t* length) {
  return guarded(__func__, [&](const Reader& read) {
    read.required("length", length) = read.required("cache", cache).cache.length(sequence, layer);
  });
}

regard_status regard_cache_append(regard_cache* cache, int64_t sequence, int64_t layer,
                                  const regard_view* k, const regard_view* v,
                                  const regard_executor* executor) {
  return guarded(__func__, [&](const Reader& read) {
    GivenExecutor threads(read, executor);
    read.required("cache", cache)
        .cache.append(sequence, read.view("k", k), read.view("v", v), layer, threads.get());
  });
}

regard_status regard_cache_read(const regard_cache* cache, int64_t sequence, int64_t layer,
                                const regard_view* k, const regard_view* v,
                                const regard_executor* executor) {
  return guarded(__func__, [&](const Reader& read) {
    GivenExecutor threads(read, executor);
    read.required("cache", cache)
        .cache.read(sequence, read.view("k", k), read.view("v", v), layer, threads.get());
  });
}

regard_status regard_cache_attend(const regard_cache* cache, const int64_t* sequences, size_t count,
                                  int64_t layer, const regard_view* q, const regard_view* out,
                                  const regard_attention_options* options) {
  return guarded(__func__, [&](const Reader& read) {
    const KVCache& own = read.required("cache", cache).cache;
    const regard::c::GivenOptions given(read, options);
    given.refuse_k_offsets(read);
    const auto ids = read.integers("sequences", sequences, count);
    if (given.q_offsets) {
      own.attend_varlen(ids, read.view("q", q), *given.q_offsets, read.view("out", out), layer,
                        given.options);
    } else {
      own.attend(ids, read.view("q", q), read.view("out", out), layer, given.options);
    }
  });
}
