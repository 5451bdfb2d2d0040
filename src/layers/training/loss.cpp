#include "layers/training/loss.h"

#include <cmath>
#include <numeric>

#include "layers/view_rows.h"
#include "regard/training.h"

namespace regard {

double layers::cross_entropy(Pass& pass, const ConstMatrix& logits, Integers targets,
                             const Matrix& d_logits) {
  const auto scope = pass.scope();
  const auto counted = static_cast<double>(
      std::max<int64_t>(std::ranges::count_if(targets, [](int64_t id) { return id >= 0; }), 1));
  auto* losses = pass.temporaries().take<double>(logits.rows);
  pass.each_row(logits, 4, [&](int64_t row) {
    const int64_t target = targets[row];
    float* d = d_logits.row(row);
    losses[row] = 0;
    if (target < 0) {
      std::fill_n(d, d_logits.columns, 0.0F);
      return;
    }
    const double chosen = logits.row(row)[target];
    const auto [max, sum] = pass.kernels().exponentiate(logits.row(row), logits.width(), 1, d);
    losses[row] = std::log(sum) + (max - chosen);
    if (d == nullptr) return;
    d[target] = static_cast<float>(d[target] - sum);
    const auto factor = static_cast<float>(1 / (sum * counted));
    for (int64_t column = 0; column < logits.columns; ++column) d[column] *= factor;
  });
  return std::accumulate(losses, losses + logits.rows, 0.0) / counted;
}

double cross_entropy(const ConstView& logits, const ConstView& targets,
                     const CrossEntropyOptions& options) {
  using namespace layers;
  const Checker check("cross_entropy");
  const int64_t classes = logits.rank() == 0 ? 0 : logits.shape()[-1];
  check.in_range("the last axis of logits", classes, 1, max_width);
  check_rows(check, "logits", logits, classes);
  check.input("targets", targets, targets.dtype(), drop_last(logits.shape(), 1));
  check.integer("targets", targets);
  if (options.d_logits) check_result(check, "d_logits", *options.d_logits, logits.shape());

  Pass pass(options.executor);
  const Integers ids = copy_integers(pass, targets);
  for (const int64_t id : ids) {
    if (id >= 0) check.in_range("a target", id, 0, classes - 1);
  }
  const ConstMatrix rows = read_rows(pass, logits);
  if (!options.d_logits) return layers::cross_entropy(pass, rows, ids, {});
  const ResultRows d_logits(pass, *options.d_logits);
  const double loss = layers::cross_entropy(pass, rows, ids, d_logits.matrix());
  d_logits.finish(pass);
  return loss;
}

}  // namespace regard
