// A paged store of keys and values for decoding. docs/cache.md describes it, and its file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "regard/attention.h"
#include "regard/positions.h"

namespace regard {

/// Set these by name: later releases may add fields between them.
struct KVCacheOptions {
  std::int64_t layers = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  /// The default is `head_dim`.
  std::optional<std::int64_t> value_dim{};
  /// float32, bfloat16, float16 or int8.
  DType dtype = DType::float32;
  /// The tokens in a page, which holds all their layers that have the same window.
  std::int64_t page_size = 64;
  /// A limit on `bytes_used()`.
  std::optional<std::int64_t> max_bytes{};
  /// UTF-8 text of your own, saved with the cache.
  std::map<std::string, std::string> metadata{};
  /// None, or one for each layer: how many keys a query sees there, its own among them, or 0 for
  /// all. Each append frees the pages that its tokens no longer see.
  std::vector<std::int64_t> windows{};
};

/// Set these by name: later releases may add fields between them.
struct EvictOptions {
  /// The tokens to keep at the start, where heads park their spare weight, and at the end.
  std::int64_t first = 4;
  std::int64_t recent = 0;
  /// How the keys were rotated, if they were. Without it they keep their old angles.
  std::optional<Rotary> rotary{};
  /// As in RopeOptions. They need `rotary`.
  std::optional<std::int64_t> dims{};
  bool interleaved = false;
  Executor* executor = nullptr;
};

/// An append, or an eviction from shared pages, would pass `max_bytes`.
class REGARD_API CacheFull : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

namespace layers {
class MultiHeadAttention;
class Rollback;
}  // namespace layers

/// Any number of threads may use one cache. A call that throws has changed nothing. A cache that
/// has been moved from may only be assigned to or destroyed.
class REGARD_API KVCache {
 public:
  explicit KVCache(const KVCacheOptions& options);
  KVCache(KVCache&& other) noexcept;
  KVCache& operator=(KVCache&& other) noexcept;
  ~KVCache();

  /// With `value_dim` filled in.
  const KVCacheOptions& options() const;
  /// The bytes in pages. A page that sequences share counts once.
  std::int64_t bytes_used() const;
  /// The ids in use, in rising order. No id is ever used twice.
  std::vector<std::int64_t> sequences() const;
  std::int64_t length(std::int64_t sequence, std::int64_t layer = 0) const;

  /// Returns the id of an empty sequence.
  std::int64_t new_sequence();
  /// Returns the id of a copy that shares its pages until either is appended to.
  std::int64_t fork(std::int64_t sequence);
  /// Cuts every layer to `length`, which none may be short of.
  void truncate(std::int64_t sequence, std::int64_t length);
  /// Apart from 0, the least length to cut to: a shorter one would need keys that windows have
  /// freed.
  std::int64_t least_length(std::int64_t sequence) const;
  /// Drops the tokens between the first and the recent ones, and returns their number. The recent
  /// ones move up, and their keys are rotated to their new positions.
  std::int64_t evict(std::int64_t sequence, const EvictOptions& options);
  void release(std::int64_t sequence);

  /// k (Hkv, n, D) and v (Hkv, n, Dv) have any floating type, and are rounded to the cache's.
  /// A null `executor` stands for `default_executor()`.
  void append(std::int64_t sequence, const ConstView& k, const ConstView& v, std::int64_t layer = 0,
              Executor* executor = nullptr);
  /// Copies the first n tokens into k (Hkv, n, D) and v (Hkv, n, Dv), of any floating type.
  void read(std::int64_t sequence, const View& k, const View& v, std::int64_t layer = 0,
            Executor* executor = nullptr) const;

  /// q (B, H, Lq, D) -> out (B, H, Lq, Dv), with one of `sequences` for each entry of B. q is
  /// float32, bfloat16 or float16. It takes no `mask`, `bias` or `key_lengths`.
  void attend(std::span<const std::int64_t> sequences, const ConstView& q, const View& out,
              std::int64_t layer = 0, const AttentionOptions& options = {}) const;
  /// The same for packed queries, as in `attention_varlen`: q (Tq, H, D) -> out (Tq, H, Dv).
  void attend_varlen(std::span<const std::int64_t> sequences, const ConstView& q,
                     const ConstView& q_offsets, const View& out, std::int64_t layer = 0,
                     const AttentionOptions& options = {}) const;

  /// Replaces `path` in one step, once the new file is on the disk. Both throw
  /// std::filesystem::filesystem_error for what the operating system refuses.
  void save(const std::filesystem::path& path) const;
  /// The same with other metadata.
  void save(const std::filesystem::path& path,
            const std::map<std::string, std::string>& metadata) const;
  /// Throws std::invalid_argument for a file that is cut, altered, foreign or too new.
  static KVCache load(const std::filesystem::path& path);

 private:
  friend class layers::MultiHeadAttention;
  friend class layers::Rollback;
  /// `attend_varlen` for float32 queries, whose bits then do not depend on how many come at once.
  REGARD_PRIVATE void attend_invariant(std::span<const std::int64_t> sequences, const ConstView& q,
                                       const ConstView& q_offsets, const View& out,
                                       std::int64_t layer, const AttentionOptions& options) const;
  /// Cuts one layer to `length`, if the sequence still exists and is longer.
  REGARD_PRIVATE void take_back(std::int64_t sequence, std::int64_t layer, std::int64_t length);

  struct REGARD_PRIVATE State;
  explicit KVCache(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace regard
