#include "layers/modules/embedding.h"

#include "base/rotary.h"
#include "layers/quantised/quantised_weights.h"

namespace regard::layers {
namespace {

/// Tasks own columns, since many tokens may add to one row.
void add_to_rows(const Pass& pass, Weights& table, Integers indices, float scale,
                 const ConstMatrix& d_y) {
  constexpr int64_t task_columns = 16;
  float* gradient = table.gradient();
  run_tasks(pass.executor(), workers_for_elements(pass.executor(), d_y.size()),
            ceil_div(d_y.columns, task_columns), [&](int64_t task, int /*worker*/) {
              const int64_t first = task * task_columns;
              const int64_t count = std::min(task_columns, d_y.columns - first);
              for (int64_t row = 0; row < d_y.rows; ++row) {
                float* sums = gradient + table.layout().at(first, indices[row]);
                for (int64_t i = 0; i < count; ++i) {
                  sums[i * cpu::panel_columns] += scale * d_y.row(row)[first + i];
                }
              }
            });
}

}  // namespace

void check_options(const Checker& check, const EmbeddingOptions& options) {
  check.in_range("vocabulary", options.vocabulary, 1, max_width);
  check.in_range("width", options.width, 1, max_width);
  check.between("scale", options.scale, -1e30, 1e30);
  check.in_range("positions", static_cast<int>(options.positions), 0,
                 static_cast<int>(Positions::sinusoidal));
  if (options.positions == Positions::learned) {
    check.in_range("max_length", options.max_length, 1, max_width);
  } else if (options.max_length != 0) {
    check.refuse("max_length is ", options.max_length, ", expected none without learned positions");
  }
}

void add_table_row(const Weights& table, int64_t index, float scale, float* sum) {
  if (table.format().is_quantised()) return add_quantised_row(table, index, scale, sum);
  with_floating_type(table.dtype(), [&]<class T>(T) {
    const auto* row = reinterpret_cast<const T*>(table.data()) + table.layout().at(0, index);
    const int64_t width = table.inputs();
    for (int64_t i = 0; i < width; ++i)
      sum[i] += scale * convert<float>(row[i * cpu::panel_columns]);
  });
}

Embedding::Embedding(WeightSet& set, const std::string& prefix, const EmbeddingOptions& options)
    : tokens_(set.add(prefix + "weight", {options.vocabulary, options.width})),
      learned_(options.positions == Positions::learned
                   ? set.add(prefix + "positions", {options.max_length, options.width})
                   : nullptr),
      scale_(static_cast<float>(options.scale)) {
  if (options.positions != Positions::sinusoidal) return;
  for (int64_t column = 0; column < options.width; ++column) {
    frequencies_.push_back(sinusoid_frequency(column, options.width));
  }
}

void Embedding::check_ids(const Checker& check, Integers ids) const {
  for (const int64_t id : ids) check.in_range("a token id", id, 0, tokens_->outputs() - 1);
}

void Embedding::check_positions(const Checker& check, Integers positions) const {
  if (learned_ == nullptr || positions.empty()) return;
  check.in_range("the length of a sequence", std::ranges::max(positions) + 1, 0,
                 learned_->outputs());
}

void Embedding::forward(Pass& pass, Integers ids, Integers positions, const Matrix& y) const {
  pass.each_row(y, 16, [&](int64_t index) {
    float* row = y.row(index);
    std::fill_n(row, y.columns, 0.0F);
    for (int64_t column = 0; column < std::ssize(frequencies_); ++column) {
      row[column] = static_cast<float>(sinusoid(positions[index], column, frequencies_[column]));
    }
    add_table_row(*tokens_, ids[index], scale_, row);
    if (learned_ != nullptr) add_table_row(*learned_, positions[index], 1, row);
  });
}

void Embedding::backward(Pass& pass, Integers ids, Integers positions,
                         const ConstMatrix& d_y) const {
  add_to_rows(pass, *tokens_, ids, scale_, d_y);
  if (learned_ != nullptr) add_to_rows(pass, *learned_, positions, 1, d_y);
}

}  // namespace regard::layers
