#include "attention/backward/broadcast_sum.h"

#include "base/threads/parallel.h"

namespace regard {
namespace {

// A running float32 sum of more terms than this would lose more than the terms' own errors. Longer
// sums are kept in float64, which then takes under a sixteenth of the memory that the terms would.
constexpr double most_float32_terms = 32;

}  // namespace

BroadcastSum::BroadcastSum(const std::optional<View>& target, const Dims& batch, Axes axes,
                           double terms, Arena& arena)
    : target_(target), sums_(target) {
  if (!target) return;
  const int64_t elements = element_count(target->shape());
  shared_ = terms > static_cast<double>(elements);
  if (target->dtype() == DType::float32 &&
      terms > most_float32_terms * static_cast<double>(elements)) {
    sums_ = View(arena.take<double>(elements), target->shape());
  }
  operand_ = Output(sums_.value_or(*target), batch, axes);
}

void clear(const std::optional<View>& target, Executor& executor) {
  if (!target || element_count(target->shape()) == 0) return;
  const View& view = *target;
  const Dims rows = drop_last(view.shape(), 1);
  const int64_t size = size_of(view.dtype());
  const cpu::RowLayout format =
      view.rank() == 0 ? cpu::RowLayout{view.dtype(), 1, size} : row_format(view);
  run_rows(executor, element_count(rows), element_count(view.shape()), [&](int64_t row) {
    clear_rows({.data = row_address(view, rows, row), .row_stride = 0, .format = format}, 0, 1);
  });
}

void BroadcastSum::finish() const {
  if (!target_ || !sums_ || sums_->dtype() == target_->dtype()) return;
  const auto* sums = static_cast<const double*>(sums_->data());
  const int64_t count = element_count(target_->shape());
  for (int64_t index = 0; index < count; ++index) {
    write(row_address(*target_, target_->shape(), index), static_cast<float>(sums[index]));
  }
}

}  // namespace regard
