// AdamW over weights as they are stored: it treats each number alone, so their order is no matter.
#pragma once

#include <vector>

#include "base/errors.h"
#include "layers/pass.h"
#include "layers/weights.h"
#include "regard/training.h"

namespace regard::layers {

class Optimiser {
 public:
  struct Entry {
    std::shared_ptr<Weights> weights;
    Memory means;
    Memory squares;
  };

  Optimiser(const Checker& check, const AdamWOptions& options);

  void add(const std::shared_ptr<Weights>& weights);
  void clear_gradients();
  /// As AdamW::step.
  double step(Pass& pass, double learning_rate);

  const std::vector<Entry>& entries() const { return entries_; }
  int64_t steps() const { return steps_; }
  void set_steps(int64_t steps) { steps_ = steps; }

 private:
  struct Run {
    cpu::AdamRun arrays;
    bool decays;
  };

  AdamWOptions options_;
  std::vector<Entry> entries_;
  std::vector<Run> runs_;  // The tasks.
  int64_t steps_ = 0;
};

}  // namespace regard::layers
