// Looking into a model as it runs. `regard inspect` and the benchmarks use it.
#pragma once

#include "model/generation/decoder.h"

namespace regard::model {

struct Probe {
  /// Runs one sequence under `watch`, and gives its embedding in `out`, before it is cut.
  static void embed(const Model& model, std::span<const int64_t> ids, const layers::Watch& watch,
                    float* out);

  /// The mean loss of predicting `ids` from the second on, for a model that generates.
  static double loss(const Model& model, std::span<const int64_t> ids, const layers::Watch& watch);

  /// The loss at each of those tokens, read as a generation with these options would read them
  /// into sequence 0 of their cache.
  static std::vector<double> stream_losses(const Model& model, std::span<const int64_t> ids,
                                           const SoloOptions& options);
};

}  // namespace regard::model
