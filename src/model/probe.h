// Looking into a model as it runs. `regard inspect` and the benchmarks use it.
#pragma once

#include <map>

#include "model/generation/decoder.h"
#include "model/network.h"

namespace regard::model {

struct Probe {
  /// Runs one sequence under `watch`, and gives its embedding in `out`, before it is cut.
  static void embed(const Model& model, std::span<const int64_t> ids, const layers::Watch& watch,
                    float* out);

  /// The mean loss of predicting `ids` from the second on, for a model that generates.
  static double loss(const Model& model, std::span<const int64_t> ids, const layers::Watch& watch);

  /// For a decoder: the logits after each packed text, as rows of `out`. Unless `whole`, the last
  /// layer computes only those rows.
  static void last_logits(const Model& model, Integers ids, Integers offsets,
                          const layers::Watch& watch, bool whole, float* out);

  /// Gives the sum of the last logits times `factors`, and in `shares` each head's direct part.
  static double attribute(const Model& model, Integers ids, const std::map<int64_t, float>& factors,
                          float* shares);

  /// For a model with an encoder: runs the decoder so that row i predicts `target[i]`.
  static void read_target(const Model& model, Integers source, Integers target,
                          const layers::Watch& watch);

  /// The loss at each of those tokens, read as a generation with these options would read them
  /// into sequence 0 of their cache.
  static std::vector<double> stream_losses(const Model& model, std::span<const int64_t> ids,
                                           const SoloOptions& options);
};

}  // namespace regard::model
