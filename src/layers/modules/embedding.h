// From token ids and positions to rows.
#pragma once

#include "layers/batch.h"
#include "layers/weights.h"
#include "regard/layers.h"

namespace regard::layers {

class Embedding {
 public:
  Embedding(WeightSet& set, const std::string& prefix, const EmbeddingOptions& options);

  Weights* table() const { return tokens_; }
  void check_ids(const Checker& check, Integers ids) const;
  void check_positions(const Checker& check, Integers positions) const;

  void forward(Pass& pass, Integers ids, Integers positions, const Matrix& y) const;
  void backward(Pass& pass, Integers ids, Integers positions, const ConstMatrix& d_y) const;

 private:
  Weights* tokens_;
  Weights* learned_;
  std::vector<double> frequencies_;  // Of each column, for sinusoidal positions.
  float scale_;
};

/// sum += scale · table[index]
void add_table_row(const Weights& table, int64_t index, float scale, float* sum);

void check_options(const Checker& check, const EmbeddingOptions& options);

}  // namespace regard::layers
