// Mixers with a state of fixed size, to set beside attention.
#pragma once

#include "network.h"

namespace experiments {

/// A gated RNN: h = z · h + (1 - z) · tanh(a), with z = sigmoid(b + bias). One linear layer makes a
/// and b from the token and the last h. The biases give memories of 2 to `span` tokens, as Tallec
/// and Ollivier (2018) advise. Its output is x + h.
class Recurrent final : public Mixer {
 public:
  Recurrent(int64_t width, int64_t span, Random& random);

  void forward(Array& x, regard::Tape& tape) override;
  void backward(Array& d, regard::Tape& tape) override;
  void add_parameters(regard::AdamW& optimiser) const override;

 private:
  int64_t width_;
  regard::Linear linear_;
  std::vector<float> biases_;
  std::vector<Array> inputs_;  // For each step: the token, and then the last h.
  std::vector<Array> gates_;   // tanh(a), and then z.
};

/// x + the delta rule with one head, no decay, and a learned strength. Its state is `keys` × width.
class DeltaRule final : public Mixer {
 public:
  DeltaRule(int64_t width, int64_t keys, Random& random);

  void forward(Array& x, regard::Tape& tape) override;
  void backward(Array& d, regard::Tape& tape) override;
  void add_parameters(regard::AdamW& optimiser) const override;

 private:
  std::vector<regard::Linear> layers_;  // For q, k, v and beta.
  std::vector<Array> inputs_;
  Array no_decay_;
};

}  // namespace experiments
