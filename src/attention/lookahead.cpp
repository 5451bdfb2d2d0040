#include "attention/lookahead.h"

#include <algorithm>

namespace regard {

int64_t Lookahead::bytes_to_fetch(const cpu::RowFormat& format) {
  constexpr int64_t most = 1024;  // In a longer row the hardware's own prefetcher takes over.
  return format.column_stride == size_of(format.dtype)
             ? std::min(format.width * format.column_stride, most)
             : 0;
}

void Lookahead::begin_tile(const Block& block, const Block* next, int64_t first_key) {
  first_key_ = first_key;
  run_count_ = 0;
  const Block* owner = &block;
  KeyRange coming{.begin = first_key + cpu::tile_keys, .end = classifier_.reach(block).end};
  if (coming.begin >= coming.end && next != nullptr) {
    owner = next;
    coming = classifier_.reach(*next);
  }
  if (coming.begin >= coming.end) return;
  const cpu::KeySpan span{
      .begin = 0,
      .end = static_cast<int>(std::min<int64_t>(coming.end - coming.begin, cpu::tile_keys))};
  add(owner->sequence.k.run(owner->kv_head(), coming.begin, problem_.head_dim), span);
  add(owner->sequence.v.run(owner->kv_head(), coming.begin, problem_.value_dim), span);
}

void Lookahead::add(const cpu::RowRun& run, cpu::KeySpan span) {
  const int64_t bytes = bytes_to_fetch(run.format);
  if (bytes == 0) return;
  runs_[run_count_++] = {
      .data = run.row(span.begin), .stride = run.row_stride, .bytes = bytes, .rows = span.size()};
}

bool Lookahead::begin_strip(const Block& block, int index) {
  int count = 0;
  for (const Run run : std::span(runs_, run_count_)) {
    const int end = run.rows * (index + 1) / block.count;
    for (int row = run.rows * index / block.count; row < end; ++row) {
      queue_.rows[count++] = {.data = run.data + row * run.stride, .bytes = run.bytes};
    }
  }
  queue_.count = count;
  queue_.fetched = 0;
  const Strip& strip = block.strips[index];
  return classifier_.reach(block.sequence, strip.first_query, strip.last_query).end <=
         first_key_ + cpu::tile_keys;
}

}  // namespace regard
