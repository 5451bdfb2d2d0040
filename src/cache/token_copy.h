// Copying tokens between the caller's arrays and a sequence's pages.
#pragma once

#include "cache/page_store.h"
#include "cpu/path.h"
#include "regard/executor.h"

namespace regard {

/// A read asks for more than a sequence holds, perhaps since another thread has just cut it.
class TooFewTokens : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// Converts one row, from or to a page.
void copy_row(const cpu::Kernels<float>& kernels, const std::byte* from,
              const cpu::RowLayout& source, std::byte* to, const cpu::RowLayout& target);

/// Checks k (Hkv, n, D) and v (Hkv, n, Dv) against the cache, and returns n.
int64_t check_tokens(const Checker& check, const PageStore& store, const ConstView& k,
                     const ConstView& v);

/// Writes them from token `first` on. The pages must be the sequence's own.
void write_tokens(const PageStore& store, const CachedSequence& sequence, int64_t layer,
                  int64_t first, const ConstView& k, const ConstView& v, Executor& executor);

void read_tokens(const PageStore& store, const CachedSequence& sequence, int64_t layer,
                 const View& k, const View& v, Executor& executor);

}  // namespace regard
