// The sequences of a cache and the pages that they share. It takes no locks.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "cache/page_layout.h"

namespace regard {

/// A page with more than one owner is never written to.
using Page = std::shared_ptr<std::byte>;

struct CachedSequence {
  std::vector<int64_t> lengths;  // One for each layer.
  std::vector<Page> pages;       // Enough for the longest.
};

class PageStore {
 public:
  PageStore(const Checker& check, const KVCacheOptions& options, int64_t next_id = 0);
  PageStore(const PageStore&) = delete;
  PageStore& operator=(const PageStore&) = delete;

  const KVCacheOptions& options() const { return options_; }
  const PageLayout& layout() const { return layout_; }
  const std::map<int64_t, CachedSequence>& sequences() const { return sequences_; }
  int64_t next_id() const { return next_id_; }
  int64_t bytes_used() const { return page_count_ * layout_.page_bytes(); }

  const CachedSequence& find(const Checker& check, int64_t id) const;
  CachedSequence& find(const Checker& check, int64_t id);
  /// Refuses a sequence whose layers differ in length.
  static void require_even(const Checker& check, int64_t id, const CachedSequence& sequence);

  int64_t add(CachedSequence sequence);
  /// Adds a sequence under an id that was given out before.
  void restore(int64_t id, CachedSequence sequence) { sequences_.emplace(id, std::move(sequence)); }
  void remove(int64_t id) { sequences_.erase(id); }

  /// Its contents are arbitrary.
  Page new_page();
  /// Gives tokens [begin, end) pages of their own, and has `write` fill them. If that throws before
  /// it has written, nothing has changed.
  template <class Write>
  void rewrite(const Checker& check, CachedSequence& sequence, int64_t begin, int64_t end,
               const Write& write) {
    const std::size_t before = sequence.pages.size();
    std::vector<Replaced> replaced = make_room(check, sequence, begin, end);
    try {
      write();
    } catch (...) {
      for (auto& [index, page] : replaced) sequence.pages[index] = std::move(page);
      sequence.pages.resize(before);
      throw;
    }
  }

  void truncate(CachedSequence& sequence, int64_t length) const {
    std::ranges::fill(sequence.lengths, length);
    free_spare_pages(sequence);
  }
  void free_spare_pages(CachedSequence& sequence) const {
    sequence.pages.resize(ceil_div(std::ranges::max(sequence.lengths), options_.page_size));
  }

  /// How many of `length` tokens lie in page number `index`.
  int64_t tokens_in_page(int64_t length, int64_t index) const {
    return std::clamp<int64_t>(length - index * options_.page_size, 0, options_.page_size);
  }

 private:
  using Replaced = std::pair<int64_t, Page>;

  /// Gives the sequence pages of its own for tokens [begin, end), and returns what they replace.
  std::vector<Replaced> make_room(const Checker& check, CachedSequence& sequence, int64_t begin,
                                  int64_t end);
  void copy_page(const CachedSequence& sequence, int64_t index, std::byte* copy) const;

  KVCacheOptions options_;
  PageLayout layout_;
  int64_t next_id_;
  int64_t page_count_ = 0;
  std::map<int64_t, CachedSequence> sequences_;  // Last, because its pages count themselves out.
};

}  // namespace regard
