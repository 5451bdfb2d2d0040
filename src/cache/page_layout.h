// Where a token lies in a page: first all keys, then all values, each [layer][head][token][row].
#pragma once

#include "attention/key_rows.h"
#include "base/errors.h"
#include "regard/kv_cache.h"

namespace regard {

class PageLayout {
 public:
  /// For `layers` of a cache's layers. The options have been checked.
  PageLayout(const KVCacheOptions& options, int64_t layers);

  /// The keys of a page, or its values.
  struct Part {
    cpu::RowLayout format;

    int64_t offset;
    int64_t bytes;
  };

  int64_t layers() const { return layers_; }
  const Part& part(Side side) const { return parts_[static_cast<int>(side)]; }
  int64_t page_bytes() const { return parts_[1].offset + parts_[1].bytes; }

  int64_t offset(Side side, int64_t layer, int64_t head = 0, int64_t token = 0) const {
    return part(side).offset +
           ((layer * kv_heads_ + head) * page_size_ + token) * part(side).format.bytes();
  }

  /// The shape and strides of one layer of a page, (Hkv, page_size, width), without its data.
  ConstView layer_view(Side side) const;

 private:
  int64_t layers_;
  int64_t kv_heads_;
  int64_t page_size_;
  Part parts_[2]{};
};

/// Refuses options that describe no cache.
void check_options(const Checker& check, const KVCacheOptions& options);

}  // namespace regard
