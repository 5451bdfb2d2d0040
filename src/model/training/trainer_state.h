#pragma once

#include "layers/training/optimiser.h"
#include "model/network.h"
#include "regard/trainer.h"

namespace regard {

struct Trainer::State {
  /// The weights are allocated once `choose` has accepted each, and hold nothing yet.
  State(const Checker& check, const TrainerOptions& given, layers::WeightSet::ChooseFormat choose);

  TrainerOptions options;
  std::string config;  // The text of config.json.
  std::shared_ptr<layers::WeightSet> weights;
  model::Network network;
  layers::Optimiser optimiser;
  Stack tape;
};

}  // namespace regard
