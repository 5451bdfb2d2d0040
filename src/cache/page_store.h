// The sequences of a cache and the pages that they share. It takes no locks.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "cache/page_layout.h"

namespace regard {

/// A page with more than one owner is never written to.
using Page = std::shared_ptr<std::byte>;

/// The layers that have one window, and so lie in the same pages.
struct LayerGroup {
  int64_t window;
  std::vector<int64_t> layers;
  PageLayout layout;
};

/// A sequence's pages of one group: enough for its longest layer.
struct PageList {
  std::vector<Page> pages{};
  int64_t freed = 0;  // So many of the first are null.
};

struct CachedSequence {
  std::vector<int64_t> lengths;  // One for each layer.
  std::vector<PageList> groups;
};

class PageStore {
 public:
  PageStore(const Checker& check, const KVCacheOptions& options, int64_t next_id = 0);
  PageStore(const PageStore&) = delete;
  PageStore& operator=(const PageStore&) = delete;

  const KVCacheOptions& options() const { return options_; }
  const std::vector<LayerGroup>& groups() const { return groups_; }
  int64_t group_of(int64_t layer) const { return places_[layer].group; }
  const cpu::RowLayout& format(Side side) const { return groups_[0].layout.part(side).format; }
  const std::map<int64_t, CachedSequence>& sequences() const { return sequences_; }
  int64_t next_id() const { return next_id_; }
  int64_t bytes_used() const { return bytes_used_; }

  std::byte* row(const CachedSequence& sequence, Side side, int64_t layer, int64_t head,
                 int64_t token) const {
    const auto [group, index] = places_[layer];
    return sequence.groups[group].pages[token / options_.page_size].get() +
           groups_[group].layout.offset(side, index, head, token % options_.page_size);
  }
  /// The first key that attention may read. The kernels prefetch whole tiles.
  int64_t first_held(const PageList& list) const {
    return round_up(list.freed * options_.page_size, cpu::tile_keys);
  }
  /// See `KVCache::least_length`.
  int64_t least_length(const CachedSequence& sequence) const;

  const CachedSequence& find(const Checker& check, int64_t id) const;
  CachedSequence& find(const Checker& check, int64_t id);
  /// Refuses a sequence whose layers differ in length.
  static void require_even(const Checker& check, int64_t id, const CachedSequence& sequence);

  CachedSequence empty_sequence() const;
  int64_t add(CachedSequence sequence);
  /// Adds a sequence under an id that was given out before.
  void restore(int64_t id, CachedSequence sequence) { sequences_.emplace(id, std::move(sequence)); }
  void remove(int64_t id) { sequences_.erase(id); }

  /// Its contents are arbitrary.
  Page new_page(int64_t group);
  /// Gives tokens [begin, end) pages of their own in one group, or else in all, and has `write`
  /// fill them. If that throws before it has written, nothing has changed.
  template <class Write>
  void rewrite(const Checker& check, CachedSequence& sequence, std::optional<int64_t> group,
               int64_t begin, int64_t end, const Write& write) {
    std::vector<Replaced> replaced = make_room(check, sequence, group, begin, end);
    try {
      write();
    } catch (...) {
      for (Replaced& each : replaced)
        sequence.groups[each.group].pages[each.index] = std::move(each.page);
      free_spare_pages(sequence);
      throw;
    }
  }

  void truncate(CachedSequence& sequence, int64_t length) const {
    std::ranges::fill(sequence.lengths, length);
    free_spare_pages(sequence);
  }
  void free_spare_pages(CachedSequence& sequence) const;
  /// Frees a group's pages that no token from `position` on sees.
  void free_unseen_pages(CachedSequence& sequence, int64_t group, int64_t position) const;

  /// How many of `length` tokens lie in page number `index`.
  int64_t tokens_in_page(int64_t length, int64_t index) const {
    return std::clamp<int64_t>(length - index * options_.page_size, 0, options_.page_size);
  }

 private:
  struct Place {
    int64_t group;
    int64_t index;  // Among its layers.
  };
  struct Replaced {
    int64_t group;
    int64_t index;
    Page page;
  };

  /// Gives the sequence pages of its own for tokens [begin, end), and returns what they replace.
  std::vector<Replaced> make_room(const Checker& check, CachedSequence& sequence,
                                  std::optional<int64_t> only, int64_t begin, int64_t end);
  void copy_page(const CachedSequence& sequence, const Replaced& copy) const;

  KVCacheOptions options_;
  std::vector<LayerGroup> groups_;  // By rising window.
  std::vector<Place> places_;
  int64_t next_id_;
  int64_t bytes_used_ = 0;
  std::map<int64_t, CachedSequence> sequences_;  // Last, because its pages count themselves out.
};

}  // namespace regard
