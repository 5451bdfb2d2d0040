// The gradients of the tables that a score program looks up.
#pragma once

#include <algorithm>
#include <vector>

#include "attention/backward/broadcast_sum.h"
#include "attention/program/program.h"

namespace regard {

/// The sums of all workers. The tables' entries are numbered through, in pages.
class TableTotals {
 public:
  static constexpr int64_t page_entries = 256;

  /// `program` may be null.
  TableTotals(const Program* program, double scores, Arena& arena) : program_(program) {
    if (program == nullptr || !program->trains_tables()) return;
    first_pages_.push_back(0);
    for (const Table& table : program->tables()) {
      sums_.emplace_back(table.gradient, Dims{}, Axes::head, scores, arena);
      const int64_t entries = table.gradient ? table.values.shape()[0] : 0;
      first_pages_.push_back(first_pages_.back() + ceil_div(entries, page_entries));
    }
  }

  explicit operator bool() const { return !sums_.empty(); }
  int64_t pages() const { return sums_.empty() ? 0 : first_pages_.back(); }
  int64_t first_page(int table) const { return first_pages_[table]; }

  void clear(Executor& executor) const {
    for (const BroadcastSum& sum : sums_) sum.clear(executor);
  }

  void add(int64_t page, const double* values) const {
    const auto table = std::ranges::upper_bound(first_pages_, page) - first_pages_.begin() - 1;
    const int64_t first = (page - first_pages_[table]) * page_entries;
    OutputSlice slice = sums_[table].sums().first();
    slice.column_stride = slice.head_stride;
    BroadcastSum::add(slice, slice.at(first), values,
                      std::min(page_entries, program_->tables()[table].values.shape()[0] - first));
  }

  void finish() const {
    for (const BroadcastSum& sum : sums_) sum.finish();
  }

 private:
  const Program* program_;
  std::vector<BroadcastSum> sums_;
  std::vector<int64_t> first_pages_;
};

/// One task's sums, for the pages that it has touched. So neither its memory nor the time that it
/// takes to hand them in grows with a large table.
class TableSums {
 public:
  TableSums(const TableTotals& totals, Arena& arena)
      : totals_(totals),
        room_(std::min(totals.pages(), most_pages)),
        slots_(arena.take<std::int32_t>(totals.pages())),
        pages_(arena.take<int64_t>(room_)),
        sums_(arena.take<double>(room_ * page_entries)) {
    if (slots_ != nullptr) std::fill_n(slots_, totals.pages(), -1);
  }

  /// `wait` returns once it is the task's turn at the totals.
  template <class Wait>
  void add(int table, int64_t offset, double gradient, const Wait& wait) {
    const int64_t page = totals_.first_page(table) + offset / page_entries;
    if (slots_[page] < 0) [[unlikely]] {
      if (used_ == room_) {
        wait();
        flush();
      }
      std::fill_n(sums_ + used_ * page_entries, page_entries, 0);
      pages_[used_] = page;
      slots_[page] = used_++;
    }
    sums_[slots_[page] * page_entries + offset % page_entries] += gradient;
  }

  /// It must be the task's turn.
  void flush() {
    for (int slot = 0; slot < used_; ++slot) {
      totals_.add(pages_[slot], sums_ + slot * page_entries);
      slots_[pages_[slot]] = -1;
    }
    used_ = 0;
  }

 private:
  static constexpr int64_t page_entries = TableTotals::page_entries;
  static constexpr int64_t most_pages = 2048;  // 4 MB

  const TableTotals& totals_;
  int64_t room_;
  std::int32_t* slots_;  // For each page, where its sums are, or -1.
  int64_t* pages_;
  double* sums_;
  std::int32_t used_ = 0;
};

}  // namespace regard
