// A small network on the public layers: an embedding, some mixers, and a classifier for each token.
#pragma once

#include <memory>

#include "study.h"

namespace experiments {

struct Array {
  Array() = default;
  explicit Array(const regard::Dims& shape);

  operator regard::View() { return {values.data(), shape}; }
  operator regard::ConstView() const { return {values.data(), shape}; }
  Array& operator+=(const Array& other);
  /// (B, L, width) as (B, heads, L, width / heads).
  regard::View heads(int64_t count);

  regard::Dims shape;
  std::vector<float> values;
};

/// Moves information between the tokens of x (B, L, width), in place.
class Mixer {
 public:
  virtual ~Mixer() = default;
  virtual void forward(Array& x, regard::Tape& tape) = 0;
  /// `d` comes as the output's gradient, and leaves as the input's.
  virtual void backward(Array& d, regard::Tape& tape) = 0;
  virtual void add_parameters(regard::AdamW& optimiser) const = 0;
};

/// x + attention(norm(x))
class Attention final : public Mixer {
 public:
  Attention(const regard::MultiHeadAttentionOptions& options, Random& random)
      : layer(options, random), norm_({.width = options.width}) {}

  void forward(Array& x, regard::Tape& tape) override;
  void backward(Array& d, regard::Tape& tape) override;
  void add_parameters(regard::AdamW& optimiser) const override;

  regard::MultiHeadAttention layer;
  Array input;  // What the layer last saw.

 private:
  regard::Norm norm_;
};

/// x + attention(x) with one head, put together from its parts so that they can differ.
class Projected final : public Mixer {
 public:
  /// With `shared`, one projection makes the queries and the keys.
  Projected(int64_t width, bool shared, regard::AttentionOptions options, Random& random);

  void forward(Array& x, regard::Tape& tape) override;
  void backward(Array& d, regard::Tape& tape) override;
  void add_parameters(regard::AdamW& optimiser) const override;

 private:
  regard::AttentionOptions options_;
  regard::Linear query_;
  regard::Linear layers_[3];
  Array qkv_[3];
  Array out_;
  Array state_;
};

/// Sets a parameter to normal numbers of this size.
void draw(const regard::Parameter& parameter, double size, Random& random);

/// The weight that each head gives to the token `back` places before, as a mean over the queries
/// from `first` up to `end` of the attention's last input. The layer must be causal and have no
/// bias.
std::vector<double> weights_on(const Attention& attention, int64_t heads, bool rotary, int64_t back,
                               int64_t first, int64_t end);

/// Sequences of one length. A token whose target is negative has none.
struct Examples {
  Examples(int64_t count, int64_t length)
      : shape{count, length}, ids(count * length), targets(count * length, -1) {}

  regard::Dims shape;
  std::vector<int64_t> ids;
  /// If there are any, the embedding of each is added to its token's.
  std::vector<int64_t> second_ids;
  std::vector<int64_t> targets;
};
using Task = std::function<Examples(Random&)>;

class Network {
 public:
  Network(const regard::EmbeddingOptions& options, int64_t classes, Random& random);

  template <class Kind, class... Arguments>
  Kind& add(Arguments&&... arguments) {
    auto mixer = std::make_unique<Kind>(std::forward<Arguments>(arguments)...);
    mixer->add_parameters(optimiser_);
    return static_cast<Kind&>(*mixers_.emplace_back(std::move(mixer)));
  }

  Array logits(const Examples& examples);
  /// Returns the loss's gradient at the embedding's output, and moves the parameters by `rate`.
  Array learn(const Examples& examples, double rate);
  void train(const Task& task, Random& random, int64_t steps, double rate);
  double accuracy(const Task& task, Random& random);

 private:
  int64_t width_;
  int64_t classes_;
  regard::Embedding embedding_;
  std::vector<std::unique_ptr<Mixer>> mixers_;
  regard::Norm norm_;
  regard::Linear head_;
  regard::AdamW optimiser_{{.beta2 = 0.98, .max_norm = 1}};
  regard::Tape tape_;
};

/// Each of 16 tokens must name the one before it.
Examples previous_token_task(Random& random);
constexpr int64_t previous_token_symbols = 16;

/// For that task, with learned positions and no mixer yet.
inline Network small_network(int64_t width, Random& random) {
  return {{.vocabulary = previous_token_symbols,
           .width = width,
           .positions = regard::Positions::learned,
           .max_length = 16},
          previous_token_symbols,
          random};
}

}  // namespace experiments
