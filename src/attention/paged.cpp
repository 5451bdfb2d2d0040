// Attention over pages that the caller owns.
#include "attention/accelerator.h"
#include "attention/call.h"
#include "regard/attention.h"

namespace regard {
namespace {

class CallersPages final : public PageTable {
 public:
  CallersPages(const Checker& check, const KeyPages& pages)
      : PageTable(checked_page_size(check, pages), pages.table.shape()[0]), pages_(pages) {
    const int64_t count = pages.k.shape()[0];
    const int64_t width = pages.table.shape()[1];
    for (int64_t sequence = 0; check.on_host() && sequence < sequences(); ++sequence) {
      const int64_t keys = length(sequence);
      if (keys < 0 || keys > max_length || ceil_div(keys, page_size()) > width) {
        check.refuse("lengths[", sequence, "] is ", keys, ", expected 0 up to the ", width,
                     " pages of ", page_size(), " keys in a row of table");
      }
      for (int64_t index = 0; index < ceil_div(keys, page_size()); ++index) {
        if (const int64_t page = id(sequence, index); page < 0 || page >= count) {
          check.refuse("table[", sequence, ", ", index, "] is ", page, ", expected one of the ",
                       count, " pages, from 0");
        }
      }
    }
  }

  int64_t length(int64_t sequence) const override { return integer(pages_.lengths, sequence); }

  int64_t longest() const override {
    if (pages_.table.device() == host_device) return PageTable::longest();
    return std::min(pages_.table.shape()[1], max_length) * page_size();
  }
  const KeyPages* arrays() const override { return &pages_; }

  const std::byte* page(Side side, int64_t sequence, int64_t index) const override {
    return entry(side == Side::keys ? pages_.k : pages_.v, id(sequence, index));
  }

 private:
  static int64_t checked_page_size(const Checker& check, const KeyPages& pages) {
    check.well_formed("k", pages.k);
    check.well_formed("v", pages.v);
    check.well_formed("table", pages.table);
    check.well_formed("lengths", pages.lengths);
    check.floating("k", pages.k);
    check.type("v", pages.v, pages.k.dtype());
    check.integer("table", pages.table);
    check.integer("lengths", pages.lengths);
    if (pages.k.rank() != 4 || pages.v.rank() != 4 ||
        drop_last(pages.k.shape(), 1) != drop_last(pages.v.shape(), 1)) {
      check.refuse("k and v have shapes ", pages.k.shape(), " and ", pages.v.shape(),
                   ", expected (pages, heads, page size, head size), alike but for the last");
    }
    if (pages.table.rank() != 2) {
      check.refuse("table has shape ", pages.table.shape(),
                   ", expected (sequences, pages of each)");
    }
    check.shape("lengths", pages.lengths, {pages.table.shape()[0]});
    check.in_range("the page size of k", pages.k.shape()[2], 1, max_length);
    return pages.k.shape()[2];
  }

  static const std::byte* entry(const ConstView& view, int64_t first, int64_t second = 0) {
    const int64_t offset =
        first * view.strides()[0] + (second == 0 ? 0 : second * view.strides()[1]);
    return static_cast<const std::byte*>(view.data()) + offset * size_of(view.dtype());
  }
  static int64_t integer(const ConstView& view, int64_t first, int64_t second = 0) {
    return read_integer(entry(view, first, second), view.dtype());
  }
  int64_t id(int64_t sequence, int64_t index) const {
    return integer(pages_.table, sequence, index);
  }

  const KeyPages& pages_;
};

/// The shape and strides of one page, without its data.
ConstView one_page(const ConstView& pages) {
  const auto last_three = [](const Dims& dims) { return Dims{dims[1], dims[2], dims[3]}; };
  return {nullptr, pages.dtype(), last_three(pages.shape()), last_three(pages.strides())};
}

void attend(Checker::Name function, const ConstView& q, const KeyPages& pages,
            const std::optional<ConstView>& q_offsets, const View& out,
            const AttentionOptions& options) {
  const Checker check = checker_for(function, options.executor);
  const CallersPages table(check, pages);
  run_forward(check,
              {.q = q,
               .k = one_page(pages.k),
               .v = one_page(pages.v),
               .q_offsets = q_offsets,
               .pages = &table},
              out, options);
}

}  // namespace

void attention_paged(const ConstView& q, const KeyPages& pages, const View& out,
                     const AttentionOptions& options) {
  attend("attention_paged", q, pages, std::nullopt, out, options);
}

void attention_paged_varlen(const ConstView& q, const KeyPages& pages, const ConstView& q_offsets,
                            const View& out, const AttentionOptions& options) {
  attend("attention_paged_varlen", q, pages, q_offsets, out, options);
}

}  // namespace regard
