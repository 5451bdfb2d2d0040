#include "attention/lookahead.h"

#include <algorithm>

namespace regard {

void Lookahead::begin_tile(int64_t first_key, const KeyRange& reach) {
  first_key_ = first_key;
  const Block* owner = &block_;
  KeyRange coming{.begin = first_key + cpu::tile_keys, .end = reach.end};
  if (coming.begin >= coming.end && next_ != nullptr) {
    owner = next_;
    coming = classifier_.reach(*next_);
  }
  key_count_ = static_cast<int>(std::clamp<int64_t>(coming.end - coming.begin, 0, cpu::tile_keys));
  if (key_count_ == 0) return;
  keys_ = owner->sequence.k.run(owner->kv_head(), coming.begin, problem_.head_dim);
  values_ = owner->sequence.v.run(owner->kv_head(), coming.begin, problem_.value_dim);
}

cpu::FetchQueue& Lookahead::during_strip(int index) {
  queue_.count = 0;
  queue_.fetched = 0;
  const int begin = key_count_ * index / block_.count;
  const int end = key_count_ * (index + 1) / block_.count;
  for (int key = begin; key < end; ++key) add(keys_.row(key), keys_.format);
  for (int key = begin; key < end; ++key) add(values_.row(key), values_.format);

  const Strip& strip = block_.strips[index];
  if (classifier_.reach(block_.sequence, strip.first_query, strip.last_query).end <=
      first_key_ + cpu::tile_keys) {
    add(strip, block_.sequence.out, problem_.value_dim);
    if (next_ != nullptr && index < next_->count)
      add(next_->strips[index], next_->sequence.q, problem_.head_dim);
  }
  return queue_;
}

void Lookahead::add(const std::byte* row, const cpu::RowFormat& format) {
  // The hardware's own prefetcher takes over in a longer row.
  constexpr int64_t most_bytes = 1024;
  if (format.column_stride != size_of(format.dtype)) return;
  queue_.rows[queue_.count++] = {
      .data = row, .bytes = std::min(format.width * format.column_stride, most_bytes)};
}

template <class Byte>
void Lookahead::add(const Strip& strip, const Slice<Byte>& slice, int width) {
  const cpu::RowFormat format = slice.format(width);
  strip.for_each_row(
      [&](int /*lane*/, int64_t head, int64_t query) { add(slice.at(head, query), format); });
}

}  // namespace regard
