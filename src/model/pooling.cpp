#include "model/pooling.h"

#include <cmath>

namespace regard::model {
namespace {

void pool_text(PoolingMode mode, const layers::ConstMatrix& states, int64_t skipped, float* out) {
  using enum PoolingMode;
  const int64_t width = states.columns;
  if (mode == first || mode == last || mode == max) {
    std::copy_n(states.row(mode == last ? states.rows - 1 : skipped), width, out);
    for (int64_t token = skipped + 1; mode == max && token < states.rows; ++token) {
      for (int64_t i = 0; i < width; ++i) out[i] = std::max(out[i], states.row(token)[i]);
    }
    return;
  }
  std::fill_n(out, width, 0.0F);
  double divisor = 0;
  for (int64_t token = skipped; token < states.rows; ++token) {
    const float* row = states.row(token);
    const float weight = mode == weighted_mean ? static_cast<float>(token + 1) : 1;
    for (int64_t i = 0; i < width; ++i) out[i] += weight * row[i];
    divisor += weight;
  }
  if (mode == mean_by_root) divisor = std::sqrt(divisor);
  for (int64_t i = 0; i < width; ++i) out[i] = static_cast<float>(out[i] / divisor);
}

}  // namespace

layers::Matrix pool(layers::Pass& pass, const layers::ConstMatrix& states, layers::Integers offsets,
                    std::span<const PoolingMode> modes, int64_t skipped) {
  const layers::Matrix pooled =
      pass.temporary(std::ssize(offsets) - 1, std::ssize(modes) * states.columns);
  run_tasks(pass.executor(), workers_for_elements(pass.executor(), states.size()), pooled.rows,
            [&](int64_t text, int /*worker*/) {
              const layers::ConstMatrix own =
                  states.part(offsets[text], offsets[text + 1] - offsets[text]);
              for (int64_t index = 0; index < std::ssize(modes); ++index)
                pool_text(modes[index], own, skipped, pooled.row(text) + index * states.columns);
            });
  return pooled;
}

layers::Matrix normalise_rows(layers::Pass& pass, const layers::Matrix& rows) {
  pass.each_row(rows, 8, [&](int64_t index) {
    const std::span row(rows.row(index), rows.columns);
    double squares = 0;
    for (const double value : row) squares += value * value;
    const double length = std::max(std::sqrt(squares), 1e-12);
    for (float& value : row) value = static_cast<float>(value / length);
  });
  return rows;
}

}  // namespace regard::model
