#include "regard/kv_cache.h"

#include <algorithm>
#include <tuple>

#include "attention/call.h"
#include "base/files/safetensors.h"
#include "base/threads/parallel.h"
#include "cache/cache_file.h"
#include "cache/cache_lock.h"
#include "cache/eviction.h"
#include "cache/token_copy.h"

namespace regard {
namespace {

void check_layer(const Checker& check, const PageStore& store, int64_t layer) {
  check.in_range("layer", layer, 0, store.options().layers - 1);
}

/// One layer of some of the cache's sequences.
class CachedPages final : public PageTable {
 public:
  CachedPages(const Checker& check, const PageStore& store, std::span<const int64_t> ids,
              int64_t layer)
      : PageTable(store.options().page_size, std::ssize(ids)), store_(store), layer_(layer) {
    check_layer(check, store, layer);
    sequences_.reserve(ids.size());
    for (const int64_t id : ids) sequences_.push_back(&store.find(check, id));
  }

  int64_t length(int64_t sequence) const override { return sequences_[sequence]->lengths[layer_]; }

  const std::byte* page(Side side, int64_t sequence, int64_t index) const override {
    return store_.row(*sequences_[sequence], side, layer_, 0, index * page_size());
  }

  int64_t first_held(int64_t sequence) const {
    return store_.first_held(sequences_[sequence]->groups[store_.group_of(layer_)]);
  }

 private:
  const PageStore& store_;
  int64_t layer_;
  std::vector<const CachedSequence*> sequences_;
};

void attend_in(const PageStore& store, std::span<const int64_t> ids, const ConstView& q,
               const std::optional<ConstView>& q_offsets, const View& out, int64_t layer,
               const AttentionOptions& options, bool invariant = false) {
  const Checker check("KVCache.attend");
  const CachedPages pages(check, store, ids, layer);
  const PageLayout& layout = store.groups()[0].layout;
  Call call(check,
            {.q = q,
             .k = layout.layer_view(Side::keys),
             .v = layout.layer_view(Side::values),
             .q_offsets = q_offsets,
             .pages = &pages,
             .invariant = invariant},
            options);
  for (int64_t index = 0; index < pages.sequences(); ++index) {
    const int64_t first = pages.first_held(index);
    if (first == 0) continue;
    const Sequence sequence(call.problem(), index);
    if (sequence.query_len > 0 && sequence.query_offset - call.problem().left < first) {
      check.refuse("the queries see keys that layer ", layer,
                   " has freed, expected a window that stays from key ", first, " on");
    }
  }
  call.set_outputs(out, options.lse, options.state);
  call.forward(executor_or_default(options.executor));
}

}  // namespace

struct KVCache::State : CacheLock {
  explicit State(std::unique_ptr<PageStore> pages) : store(std::move(pages)) {}
  ~State() {
    if (is_torn()) std::ignore = store.release();  // Freeing it could crash.
  }

  std::unique_ptr<PageStore> store;
};

KVCache::KVCache(std::unique_ptr<State> state) : state_(std::move(state)) {}
KVCache::KVCache(const KVCacheOptions& options)
    : KVCache(std::make_unique<State>(std::make_unique<PageStore>(Checker("KVCache"), options))) {}
KVCache::KVCache(KVCache&& other) noexcept = default;
KVCache& KVCache::operator=(KVCache&& other) noexcept = default;
KVCache::~KVCache() = default;

const KVCacheOptions& KVCache::options() const {
  return state_->store->options();
}

int64_t KVCache::bytes_used() const {
  const auto lock = state_->reading();
  return state_->store->bytes_used();
}

std::vector<int64_t> KVCache::sequences() const {
  const auto lock = state_->reading();
  std::vector<int64_t> ids;
  for (const auto& [id, sequence] : state_->store->sequences()) ids.push_back(id);
  return ids;
}

int64_t KVCache::length(int64_t sequence, int64_t layer) const {
  const Checker check("KVCache.length");
  const auto lock = state_->reading();
  check_layer(check, *state_->store, layer);
  return state_->store->find(check, sequence).lengths[layer];
}

int64_t KVCache::new_sequence() {
  const auto lock = state_->writing();
  return state_->store->add(state_->store->empty_sequence());
}

int64_t KVCache::fork(int64_t sequence) {
  const Checker check("KVCache.fork");
  const auto lock = state_->writing();
  const CachedSequence& source = state_->store->find(check, sequence);
  PageStore::require_even(check, sequence, source);
  return state_->store->add(source);
}

void KVCache::truncate(int64_t sequence, int64_t length) {
  const Checker check("KVCache.truncate");
  const auto lock = state_->writing();
  CachedSequence& target = state_->store->find(check, sequence);
  const auto shortest = std::ranges::min_element(target.lengths);
  if (length < 0 || length > *shortest) {
    check.refuse("length is ", length, ", expected 0 to the ", *shortest, " tokens in layer ",
                 shortest - target.lengths.begin());
  }
  if (const int64_t least = state_->store->least_length(target); length > 0 && length < least) {
    check.refuse("length is ", length, ", expected 0 or at least ", least,
                 ", since windows have freed the keys before");
  }
  state_->store->truncate(target, length);
}

int64_t KVCache::least_length(int64_t sequence) const {
  const auto lock = state_->reading();
  return state_->store->least_length(
      state_->store->find(Checker("KVCache.least_length"), sequence));
}

void KVCache::take_back(int64_t sequence, int64_t layer, int64_t length) {
  const auto lock = state_->writing();
  PageStore& store = *state_->store;
  if (!store.sequences().contains(sequence)) return;
  CachedSequence& target = store.find(Checker("KVCache"), sequence);
  target.lengths[layer] = std::min(target.lengths[layer], length);
  store.free_spare_pages(target);
}

int64_t KVCache::evict(int64_t sequence, const EvictOptions& options) {
  const auto lock = state_->writing();
  return evict_tokens(*state_->store, sequence, options);
}

void KVCache::release(int64_t sequence) {
  const auto lock = state_->writing();
  state_->store->find(Checker("KVCache.release"), sequence);
  state_->store->remove(sequence);
}

void KVCache::append(int64_t sequence, const ConstView& k, const ConstView& v, int64_t layer,
                     Executor* executor) {
  const Checker check("KVCache.append");
  PageStore& store = *state_->store;
  check_layer(check, store, layer);
  const int64_t tokens = check_tokens(check, store, k, v);
  const auto lock = state_->writing();
  CachedSequence& target = store.find(check, sequence);
  const int64_t first = target.lengths[layer];
  check.in_range("the length after it", first + tokens, 0, max_length);
  store.rewrite(check, target, store.group_of(layer), first, first + tokens, [&] {
    write_tokens(store, target, layer, first, k, v, executor_or_default(executor));
  });
  target.lengths[layer] += tokens;
  if (tokens > 0) store.free_unseen_pages(target, store.group_of(layer), first);
}

void KVCache::read(int64_t sequence, const View& k, const View& v, int64_t layer,
                   Executor* executor) const {
  const Checker check("KVCache.read");
  const PageStore& store = *state_->store;
  check_layer(check, store, layer);
  const int64_t tokens = check_tokens(check, store, k, v);
  check.output("k", k, k.dtype(), k.shape());
  check.output("v", v, v.dtype(), v.shape());
  const auto lock = state_->reading();
  const CachedSequence& source = store.find(check, sequence);
  if (tokens > source.lengths[layer]) {
    check.refuse<TooFewTokens>("the length of k is ", tokens, ", expected 0 to ",
                               source.lengths[layer]);
  }
  if (tokens > 0 && source.groups[store.group_of(layer)].freed > 0)
    check.refuse("layer ", layer, " has freed its first keys, expected one that holds them all");
  read_tokens(store, source, layer, k, v, executor_or_default(executor));
}

void KVCache::attend(std::span<const int64_t> sequences, const ConstView& q, const View& out,
                     int64_t layer, const AttentionOptions& options) const {
  const auto lock = state_->reading();
  attend_in(*state_->store, sequences, q, std::nullopt, out, layer, options);
}

void KVCache::attend_varlen(std::span<const int64_t> sequences, const ConstView& q,
                            const ConstView& q_offsets, const View& out, int64_t layer,
                            const AttentionOptions& options) const {
  const auto lock = state_->reading();
  attend_in(*state_->store, sequences, q, q_offsets, out, layer, options);
}

void KVCache::attend_invariant(std::span<const int64_t> sequences, const ConstView& q,
                               const ConstView& q_offsets, const View& out, int64_t layer,
                               const AttentionOptions& options) const {
  const auto lock = state_->reading();
  attend_in(*state_->store, sequences, q, q_offsets, out, layer, options, true);
}

void KVCache::save(const std::filesystem::path& path) const {
  save(path, options().metadata);
}

void KVCache::save(const std::filesystem::path& path, const Metadata& metadata) const {
  check_metadata(Checker("KVCache.save"), metadata);
  const auto lock = state_->reading();
  save_cache(*state_->store, path, metadata);
}

KVCache KVCache::load(const std::filesystem::path& path) {
  return KVCache(std::make_unique<State>(load_cache(path)));
}

}  // namespace regard
