// The sequences that requests have left behind, for later ones that begin alike.
#pragma once

#include <list>

#include "layers/batch.h"

namespace regard::model {

/// The first `length` tokens of a sequence.
struct Prefix {
  int64_t sequence = 0;
  int64_t length = 0;
};

inline int64_t common_length(layers::Integers a, layers::Integers b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

class PrefixCache {
 public:
  explicit PrefixCache(KVCache& cache) : cache_(cache) {}

  int64_t size() const { return std::ssize(entries_); }

  /// How much of `wanted` a sequence that holds `tokens` can supply.
  Prefix supplied(int64_t sequence, layers::Integers tokens, layers::Integers wanted) const;
  /// The longest start of `wanted` that is here, which then counts as used.
  Prefix find(layers::Integers wanted);
  /// Takes over a sequence.
  void keep(int64_t sequence, layers::Integers tokens);
  /// Drops the last page of the sequence that was used least recently. False if there is none.
  bool drop_page();
  void clear();

 private:
  struct Entry {
    int64_t sequence;
    std::vector<int64_t> tokens;
  };

  void drop_oldest();

  KVCache& cache_;
  std::list<Entry> entries_;  // The most recently used is last.
};

}  // namespace regard::model
