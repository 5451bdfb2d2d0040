// Where a sequence's keys and values lie. Dense, packed or paged, a tile of them is a list of rows.
#pragma once

#include <optional>
#include <utility>

#include "attention/operand.h"
#include "base/format.h"
#include "base/quantised.h"
#include "regard/attention.h"

namespace regard {

enum class Side : std::uint8_t { keys, values };
constexpr Side both_sides[] = {Side::keys, Side::values};

constexpr int group_shift(Side side) {
  return side == Side::keys ? key_group_shift : value_group_shift;
}

/// The pages of a batch of sequences. Each holds `page_size` tokens of all KV heads.
class PageTable {
 public:
  PageTable(int64_t page_size, int64_t sequences) : page_size_(page_size), sequences_(sequences) {}
  virtual ~PageTable() = default;

  int64_t page_size() const { return page_size_; }
  int64_t sequences() const { return sequences_; }
  virtual int64_t length(int64_t sequence) const = 0;
  /// No sequence is longer.
  virtual int64_t longest() const {
    int64_t most = 0;
    for (int64_t index = 0; index < sequences_; ++index) most = std::max(most, length(index));
    return most;
  }
  /// Null unless they are the caller's.
  virtual const KeyPages* arrays() const { return nullptr; }
  /// The first element in a sequence's page number `index`.
  virtual const std::byte* page(Side side, int64_t sequence, int64_t index) const = 0;

 private:
  int64_t page_size_;
  int64_t sequences_;
};

/// One sequence's keys, or its values.
class KeyRows {
 public:
  using List = cpu::RowList<const std::byte>;

  KeyRows() = default;
  /// With `pages`, `slice` gives only the type and the strides within a page.
  KeyRows(Side side, const InputSlice& slice, int width, const PageTable* pages, int64_t sequence);

  /// From now on, every head's rows are those of this one. It is not for pages.
  void keep_head(int64_t head) { slice_.data += head * std::exchange(slice_.head_stride, 0); }

  /// Entry j, for j in `span`, is the row of key `first_key + j`.
  List tile(int64_t head, int64_t first_key, cpu::KeySpan span) const;

  /// Calls `visit(rows, keys)` for each part of `span` whose rows are equally spaced.
  template <class Visit>
  void for_each_run(int64_t head, int64_t first_key, cpu::KeySpan span, const Visit& visit) const {
    for (int key = span.begin; key < span.end;) {
      const Run run = run_from(head, first_key + key);
      const int end = std::min(key + run.rows, span.end);
      visit(cpu::RowRun{run.data, slice_.row_stride, format_}, cpu::KeySpan{key, end});
      key = end;
    }
  }

  /// Whether the decode kernels can read the rows where they lie: they must be contiguous, at
  /// rising addresses, and no segment may span two pages.
  bool has_segments(int lanes, bool whole_vectors) const {
    return format_.column_stride == size_of(format_.dtype) && format_.width >= lanes &&
           (format_.width % lanes == 0 || (!whole_vectors && format_.dtype != DType::int8)) &&
           slice_.row_stride >= 0 &&
           (pages_ == nullptr || pages_->page_size() % cpu::segment_keys == 0);
  }
  /// The segments that hold the keys in `span`.
  cpu::RowSegments segments(int64_t head, int64_t first_key, cpu::KeySpan span) const {
    if (pages_ != nullptr || span.size() < cpu::tile_keys)
      return some_segments(head, first_key, span);
    const std::byte* first = slice_.at(head, first_key);
    const int64_t step = cpu::segment_keys * slice_.row_stride;
    return {{first, first + step, first + 2 * step, first + 3 * step}, slice_.row_stride, format_};
  }

  /// The tile where it lies, if that is one contiguous matrix of this format.
  std::optional<cpu::KeyPanel> panel(const Format& wanted, int64_t head, int64_t first_key,
                                     cpu::KeySpan span) const {
    const int64_t size = wanted.unit_bytes;
    if (format_of(format_.dtype) != wanted || format_.column_stride != size ||
        slice_.row_stride != format_.width * size) {
      return std::nullopt;
    }
    const Run run = run_from(head, first_key);
    if (run.rows < span.end || (reinterpret_cast<std::uintptr_t>(run.data) & (size - 1)) != 0) {
      return std::nullopt;
    }
    return {{cpu::as_packed(run.data), format_.width, format_.width}};
  }

 private:
  struct Run {
    const std::byte* data;
    int rows;  // To the end of the page, or of a tile.
  };
  cpu::RowSegments some_segments(int64_t head, int64_t first_key, cpu::KeySpan span) const;
  Run run_from(int64_t head, int64_t key) const;

  Side side_ = Side::keys;
  InputSlice slice_;
  cpu::RowLayout format_{};
  const PageTable* pages_ = nullptr;
  int64_t sequence_ = 0;
};

}  // namespace regard
