// Sparse patterns of attention. docs/long-context.md describes them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "regard/export.h"
#include "regard/view.h"

namespace regard {

/// A query at position p sees keys p - left to p + right, inclusive. An empty side is open.
struct Window {
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};
};

/// Query i stands at position p = i + key_len - query_len.
struct Lengths {
  std::int64_t query_len = 0;
  std::int64_t key_len = query_len;
};

namespace detail {
struct BlockMaskAccess;
}  // namespace detail

/// Which keys each query sees, exact to the token and stored by blocks of 64 × 64. Attention's time
/// follows the blocks that are not empty. It never changes, and copies share its memory. A wrong
/// argument throws std::invalid_argument.
class REGARD_API BlockMask {
 public:
  /// A window, and tokens at the positions `global_tokens`, which see and are seen by all.
  static BlockMask window(const Lengths& lengths, const Window& window,
                          std::span<const std::int64_t> global_tokens = {});
  /// Tokens count in runs of `width`. A query sees its own run, and every `stride`-th from there.
  static BlockMask strided(const Lengths& lengths, std::int64_t stride, std::int64_t width = 1);
  /// Causal, but all see the first `prefix` keys.
  static BlockMask prefix(const Lengths& lengths, std::int64_t prefix);
  /// A token sees those with its own id. `ids` has integers (L,) or (B, L).
  static BlockMask documents(const ConstView& ids);
  /// `blocks` is boolean, with an element for each square of `block_size` tokens: (rows, columns),
  /// (H, rows, columns) or (B, H, rows, columns).
  static BlockMask from_blocks(const Lengths& lengths, const ConstView& blocks,
                               std::int64_t block_size = 64);

  /// Fills the booleans `visible`, a small part of the matrix, whose corner is (query, key).
  using Predicate = std::function<void(std::int64_t query, std::int64_t key, const View& visible)>;
  static BlockMask from_predicate(const Lengths& lengths, const Predicate& predicate);

  /// One mask for each head, from masks that heads share.
  static BlockMask stack(std::span<const BlockMask> heads);

  BlockMask operator&(const BlockMask& other) const;
  BlockMask operator|(const BlockMask& other) const;

  /// (B, H, Lq, Lk), where a B or H of 1 is shared.
  Dims shape() const;
  /// The share of the blocks that are not empty.
  double density() const;
  /// Fills booleans of `shape()`.
  void read(const View& dense) const;

  /// A call on a GPU needs a copy of these bytes there, aligned to 8, and `on` says where that is.
  std::span<const std::byte> bytes() const;
  BlockMask on(int device, const void* copy) const;

 private:
  friend struct detail::BlockMaskAccess;
  explicit BlockMask(std::shared_ptr<const std::int64_t> words) : words_(std::move(words)) {}

  std::shared_ptr<const std::int64_t> words_;
  int device_ = host_device;
  const void* copy_ = nullptr;
};

}  // namespace regard
