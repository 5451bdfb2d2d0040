#include "attention/key_rows.h"

#include <algorithm>

namespace regard {

KeyRows::KeyRows(Side side, const InputSlice& slice, int width, const PageTable* pages,
                 int64_t sequence)
    : side_(side), slice_(slice), format_(slice.format(width)), pages_(pages), sequence_(sequence) {
  format_.group_shift = group_shift(side);
}

KeyRows::Run KeyRows::run_from(int64_t head, int64_t key) const {
  if (pages_ == nullptr) return {.data = slice_.at(head, key), .rows = cpu::tile_keys};
  const int64_t size = pages_->page_size();
  return {.data = pages_->page(side_, sequence_, key / size) + head * slice_.head_stride +
                  key % size * slice_.row_stride,
          .rows = static_cast<int>(std::min<int64_t>(size - key % size, cpu::tile_keys))};
}

cpu::RowSegments KeyRows::some_segments(int64_t head, int64_t first_key, cpu::KeySpan span) const {
  cpu::RowSegments segments{.segments = {}, .row_stride = slice_.row_stride, .format = format_};
  for (int key = span.begin / cpu::segment_keys * cpu::segment_keys; key < span.end;) {
    const Run run = run_from(head, first_key + key);
    for (int row = 0; row < run.rows && key < span.end;
         row += cpu::segment_keys, key += cpu::segment_keys) {
      segments.segments[key / cpu::segment_keys] = run.data + row * slice_.row_stride;
    }
  }
  return segments;
}

KeyRows::List KeyRows::tile(int64_t head, int64_t first_key, cpu::KeySpan span) const {
  List list;
  list.count = span.end;
  list.format = format_;
  for_each_run(head, first_key, span, [&](const cpu::RowRun run, cpu::KeySpan keys) {
    for (int row = 0; row < keys.size(); ++row) list.rows[keys.begin + row] = run.row(row);
  });
  return list;
}

}  // namespace regard
