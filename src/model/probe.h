// Looking into a model as it runs. `regard inspect` and the benchmarks use it.
#pragma once

#include "layers/batch.h"
#include "regard/model.h"

namespace regard::model {

struct Probe {
  /// Runs one sequence under `watch`, and gives its embedding in `out` (width,).
  static void embed(const Model& model, std::span<const int64_t> ids, const layers::Watch& watch,
                    float* out);

  /// The mean loss of predicting `ids` from the second on.
  static double loss(const Model& model, std::span<const int64_t> ids, const layers::Watch& watch);
};

}  // namespace regard::model
