#include "cache/page_store.h"

#include <algorithm>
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
    : options_(options), layout_(check, options), next_id_(next_id) {
  check_metadata(check, options.metadata);
  options_.value_dim = options.value_dim.value_or(options.head_dim);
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

Page PageStore::new_page() {
  auto* memory = static_cast<std::byte*>(::operator new(layout_.page_bytes(), page_alignment));
  advise_huge_pages(memory, layout_.page_bytes());
  ++page_count_;
  return {memory, [this](std::byte* page) {
            ::operator delete(page, page_alignment);
            --page_count_;
          }};
}

std::vector<PageStore::Replaced> PageStore::make_room(const Checker& check,
                                                      CachedSequence& sequence, int64_t begin,
                                                      int64_t end) {
  if (begin == end) return {};
  std::vector<Page>& pages = sequence.pages;
  const int64_t first = begin / options_.page_size;
  const int64_t last = ceil_div(end, options_.page_size);
  const auto is_own = [&](int64_t index) {
    return index < std::ssize(pages) && pages[index].use_count() == 1;
  };
  int64_t needed = std::max<int64_t>(last - std::ssize(pages), 0);
  for (int64_t index = first; index < std::min(last, std::ssize(pages)); ++index) {
    needed += is_own(index) ? 0 : 1;
  }
  if (needed == 0) return {};
  if (options_.max_bytes && page_count_ + needed > *options_.max_bytes / layout_.page_bytes()) {
    check.refuse<CacheFull>("the cache is full: writing ", end - begin, " tokens needs ", needed,
                            " pages of ", layout_.page_bytes(), " bytes, and ", bytes_used(),
                            " of max_bytes = ", *options_.max_bytes, " are in use");
  }

  std::vector<Replaced> swaps;
  swaps.reserve(needed);
  for (int64_t index = first; index < last; ++index) {
    if (!is_own(index)) swaps.emplace_back(index, new_page());
  }
  pages.resize(std::max(last, std::ssize(pages)));  // Nothing throws after this.
  for (auto& [index, page] : swaps) {
    if (pages[index]) copy_page(sequence, index, page.get());
    pages[index].swap(page);
  }
  return swaps;
}

void PageStore::copy_page(const CachedSequence& sequence, int64_t index, std::byte* copy) const {
  for (const Side side : both_sides) {
    for (int64_t layer = 0; layer < options_.layers; ++layer) {
      const int64_t bytes =
          tokens_in_page(sequence.lengths[layer], index) * layout_.part(side).format.bytes();
      for (int64_t head = 0; head < options_.kv_heads; ++head) {
        const int64_t offset = layout_.offset(side, layer, head);
        std::copy_n(sequence.pages[index].get() + offset, bytes, copy + offset);
      }
    }
  }
}

}  // namespace regard
