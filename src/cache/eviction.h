#pragma once

#include "cache/page_store.h"
#include "regard/executor.h"

namespace regard {

/// `KVCache::evict`, under the cache's lock.
int64_t evict_tokens(PageStore& store, int64_t id, const EvictOptions& options);

}  // namespace regard
