#include "model/generation/prefix_cache.h"

namespace regard::model {

Prefix PrefixCache::supplied(int64_t sequence, layers::Integers tokens,
                             layers::Integers wanted) const {
  const int64_t length = common_length(tokens, wanted);
  return {sequence, length >= cache_.least_length(sequence) ? length : 0};
}

Prefix PrefixCache::find(layers::Integers wanted) {
  Prefix longest;
  auto found = entries_.end();
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    const Prefix own = supplied(entry->sequence, entry->tokens, wanted);
    if (own.length == 0 || own.length < longest.length) continue;
    longest = own;
    found = entry;
  }
  if (found != entries_.end()) entries_.splice(entries_.end(), entries_, found);
  return longest;
}

void PrefixCache::keep(int64_t sequence, layers::Integers tokens) {
  constexpr int64_t most_entries = 1024;  // Each request is compared with them all.
  if (find(tokens).length == std::ssize(tokens)) return cache_.release(sequence);
  std::erase_if(entries_, [&](const Entry& entry) {
    if (supplied(sequence, tokens, entry.tokens).length < std::ssize(entry.tokens)) return false;
    cache_.release(entry.sequence);
    return true;
  });
  entries_.push_back({sequence, {tokens.begin(), tokens.end()}});
  if (size() > most_entries) drop_oldest();
}

bool PrefixCache::drop_page() {
  if (entries_.empty()) return false;
  Entry& oldest = entries_.front();
  const int64_t page = cache_.options().page_size;
  const int64_t length = (std::ssize(oldest.tokens) - 1) / page * page;
  if (length == 0 || length < cache_.least_length(oldest.sequence)) {
    drop_oldest();
  } else {
    cache_.truncate(oldest.sequence, length);
    oldest.tokens.resize(length);
  }
  return true;
}

void PrefixCache::clear() {
  while (!entries_.empty()) drop_oldest();
}

void PrefixCache::drop_oldest() {
  cache_.release(entries_.front().sequence);
  entries_.pop_front();
}

}  // namespace regard::model
