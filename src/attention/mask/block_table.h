// How a BlockMask is stored: one array of words, so that PyTorch can carry it as a tensor.
//
// A row holds 64 queries of one head of one sequence, as runs of tiles with one pattern each. A
// pattern is 64 words, one for each query. Pattern 0 has all bits set.
#pragma once

#include <algorithm>
#include <ranges>
#include <span>

#include "attention/mask/dense_summary.h"
#include "regard/block_mask.h"

namespace regard {

class BlockTable {
 public:
  static constexpr int side = cpu::tile_keys;
  static constexpr int64_t full = 0;
  static constexpr int64_t empty = -1;

  enum Header : std::uint8_t {
    batch,
    heads,
    queries,
    keys,
    first_run,
    first_pattern,
    words,
    count
  };

  /// Tiles [begin, end).
  struct Run {
    int64_t begin;
    int64_t end;
    int64_t pattern;
  };

  /// One row's runs, in order.
  class Row {
   public:
    Row(const int64_t* words, int64_t size) : words_(words), size_(size) {}

    int64_t size() const { return size_; }
    Run operator[](int64_t index) const {
      return {words_[3 * index], words_[3 * index + 1], words_[3 * index + 2]};
    }
    /// The first run that ends after `tile`, or an empty one far away.
    Run from(int64_t tile) const {
      const int64_t index = *std::ranges::partition_point(
          std::views::iota(int64_t{0}, size_), [&](int64_t at) { return (*this)[at].end <= tile; });
      return index < size_ ? (*this)[index] : Run{max_length, max_length, empty};
    }
    int64_t pattern_at(int64_t tile) const {
      const Run run = from(tile);
      return run.begin <= tile ? run.pattern : empty;
    }

   private:
    const int64_t* words_;
    int64_t size_;
  };

  explicit BlockTable(const int64_t* data) : data_(data) {}

  Dims shape() const { return {data_[batch], data_[heads], data_[queries], data_[keys]}; }
  std::span<const int64_t> all() const { return {data_, static_cast<std::size_t>(data_[words])}; }
  bool per_head() const { return data_[heads] > 1; }

  /// Indices along a shared axis are ignored.
  Row row(int64_t sequence, int64_t head, int64_t query) const {
    const int64_t matrix =
        (data_[batch] > 1 ? sequence : 0) * data_[heads] + (per_head() ? head : 0);
    const int64_t* starts = data_ + count + matrix * ceil_div(data_[queries], side) + query / side;
    return {data_ + data_[first_run] + 3 * starts[0], starts[1] - starts[0]};
  }

  KeyBits bits(int64_t pattern, int64_t query) const {
    return pattern == empty ? 0 : data_[data_[first_pattern] + pattern * side + query % side];
  }

 private:
  const int64_t* data_;
};

struct detail::BlockMaskAccess {
  static BlockTable table(const BlockMask& mask) { return BlockTable(mask.words_.get()); }
  /// The words on the mask's device.
  static ConstView copy(const BlockMask& mask) {
    return ConstView(mask.copy_, DType::int64, {std::ssize(table(mask).all())}).on(mask.device_);
  }
  static BlockMask wrap(std::shared_ptr<const int64_t> words) {
    return BlockMask(std::move(words));
  }
};

using detail::BlockMaskAccess;

}  // namespace regard
