#include "cache/page_store.h"

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "base/files/safetensors.h"
#include "base/os/system.h"

namespace regard {
namespace {

// `allocate` aligns to more, which many small pages would waste.
constexpr std::align_val_t page_alignment{64};

}  // namespace

PageStore::PageStore(const Checker& check, const KVCacheOptions& options, int64_t next_id)
    : options_(options), next_id_(next_id) {
  check_options(check, options);
  check_metadata(check, options.metadata);
  options_.value_dim = options.value_dim.value_or(options.head_dim);
  std::map<int64_t, std::vector<int64_t>> by_window;
  for (int64_t layer = 0; layer < options.layers; ++layer)
    by_window[options.windows.empty() ? 0 : options.windows[layer]].push_back(layer);
  places_.resize(options.layers);
  for (const auto& [window, layers] : by_window) {
    for (int64_t index = 0; index < std::ssize(layers); ++index)
      places_[layers[index]] = {std::ssize(groups_), index};
    groups_.push_back({window, layers, {options, std::ssize(layers)}});
  }
}

int64_t PageStore::least_length(const CachedSequence& sequence) const {
  int64_t least = 0;
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    if (const int64_t first = first_held(sequence.groups[group]); first > 0)
      least = std::max(least, first + groups_[group].window - 1);
  }
  return least;
}

CachedSequence PageStore::empty_sequence() const {
  return {std::vector<int64_t>(options_.layers), std::vector<PageList>(groups_.size())};
}

const CachedSequence& PageStore::find(const Checker& check, int64_t id) const {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) {
    check.refuse("sequence is ", id,
                 id >= 0 && id < next_id_ ? ", which has been released" : ", which is unknown",
                 ", expected an id from new_sequence or fork");
  }
  return found->second;
}

CachedSequence& PageStore::find(const Checker& check, int64_t id) {
  return const_cast<CachedSequence&>(std::as_const(*this).find(check, id));
}

void PageStore::require_even(const Checker& check, int64_t id, const CachedSequence& sequence) {
  const auto [shortest, longest] = std::ranges::minmax(sequence.lengths);
  if (shortest != longest) {
    check.refuse("sequence ", id, " is mid-step, with ", shortest, " to ", longest,
                 " tokens in its layers, expected one length: finish the step, or truncate it");
  }
}

int64_t PageStore::add(CachedSequence sequence) {
  restore(next_id_, std::move(sequence));
  return next_id_++;
}

Page PageStore::new_page(int64_t group) {
  const int64_t bytes = groups_[group].layout.page_bytes();
  auto* memory = static_cast<std::byte*>(::operator new(bytes, page_alignment));
  advise_huge_pages(memory, bytes);
  bytes_used_ += bytes;
  return {memory, [this, bytes](std::byte* page) {
            ::operator delete(page, page_alignment);
            bytes_used_ -= bytes;
          }};
}

void PageStore::free_spare_pages(CachedSequence& sequence) const {
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    int64_t longest = 0;
    for (const int64_t layer : groups_[group].layers)
      longest = std::max(longest, sequence.lengths[layer]);
    PageList& list = sequence.groups[group];
    list.pages.resize(ceil_div(longest, options_.page_size));
    list.freed = std::min<int64_t>(list.freed, std::ssize(list.pages));
  }
}

void PageStore::free_unseen_pages(CachedSequence& sequence, int64_t group, int64_t position) const {
  const LayerGroup& own = groups_[group];
  if (own.window == 0) return;
  for (const int64_t layer : own.layers) position = std::min(position, sequence.lengths[layer]);
  const int64_t first =
      std::max<int64_t>(position + 1 - own.window, 0) / cpu::tile_keys * cpu::tile_keys;
  PageList& list = sequence.groups[group];
  while (list.freed < first / options_.page_size) list.pages[list.freed++].reset();
}

std::vector<PageStore::Replaced> PageStore::make_room(const Checker& check,
                                                      CachedSequence& sequence,
                                                      std::optional<int64_t> only, int64_t begin,
                                                      int64_t end) {
  if (begin == end) return {};
  const int64_t first = begin / options_.page_size;
  const int64_t last = ceil_div(end, options_.page_size);
  std::vector<Replaced> swaps;
  int64_t bytes = 0;
  for (int64_t group = only.value_or(0); group <= only.value_or(std::ssize(groups_) - 1); ++group) {
    std::vector<Page>& pages = sequence.groups[group].pages;
    const int64_t page_bytes = groups_[group].layout.page_bytes();
    for (int64_t index = first; index < last; ++index) {
      if (index < std::ssize(pages) && pages[index].use_count() == 1) continue;
      swaps.push_back({group, index, nullptr});
      if (__builtin_add_overflow(bytes, page_bytes, &bytes)) throw std::bad_alloc();
    }
    pages.reserve(std::bit_ceil(static_cast<std::size_t>(last)));
  }
  if (options_.max_bytes && bytes > *options_.max_bytes - bytes_used_) {
    check.refuse<CacheFull>("the cache is full: writing ", end - begin, " tokens needs ",
                            swaps.size(), " pages of ", bytes / std::ssize(swaps), " bytes, and ",
                            bytes_used_, " of max_bytes = ", *options_.max_bytes, " are in use");
  }
  for (Replaced& each : swaps) each.page = new_page(each.group);
  for (Replaced& each : swaps) {  // Nothing throws here.
    std::vector<Page>& pages = sequence.groups[each.group].pages;
    pages.resize(std::max<int64_t>(last, std::ssize(pages)));
    if (pages[each.index]) copy_page(sequence, each);
    pages[each.index].swap(each.page);
  }
  return swaps;
}

void PageStore::copy_page(const CachedSequence& sequence, const Replaced& copy) const {
  const auto& [window, layers, layout] = groups_[copy.group];
  const std::byte* source = sequence.groups[copy.group].pages[copy.index].get();
  for (const Side side : both_sides) {
    for (int64_t index = 0; index < std::ssize(layers); ++index) {
      const int64_t bytes =
          tokens_in_page(sequence.lengths[layers[index]], copy.index) * format(side).bytes();
      for (int64_t head = 0; head < options_.kv_heads; ++head) {
        const int64_t offset = layout.offset(side, index, head);
        std::copy_n(source + offset, bytes, copy.page.get() + offset);
      }
    }
  }
}

}  // namespace regard
