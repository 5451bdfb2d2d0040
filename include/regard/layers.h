// The layers of a transformer, forward and backward. docs/layers.md describes them.
// Set all options by name: later releases may add fields between them.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include "regard/activation.h"
#include "regard/attention.h"
#include "regard/kv_cache.h"
#include "regard/parameter.h"

namespace regard {

/// Keeps what backward calls need. They must come in the reverse order of the forward calls, and
/// each frees its part for use again.
class REGARD_API Tape {
 public:
  Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape();

  /// Forgets the forward calls that still wait for their backward call.
  void clear();

 private:
  friend class Layer;
  struct REGARD_PRIVATE State;
  std::unique_ptr<State> state_;
};

struct ForwardOptions {
  /// Give one if a backward call will follow.
  Tape* tape = nullptr;
  /// Packs sequences into an x of (tokens, inputs): B + 1 offsets, from 0 to the number of tokens.
  std::span<const std::int64_t> offsets{};

  /// For cross-attention: where keys and values come from. It is shaped and packed as x is.
  std::optional<ConstView> source{};
  std::span<const std::int64_t> source_offsets{};

  /// Each sequence of x continues one of the cache's `sequences`, in its layer `layer`. It is for
  /// self-attention.
  KVCache* cache = nullptr;
  std::span<const std::int64_t> sequences{};
  std::int64_t layer = 0;

  /// Null stands for `default_executor()`.
  Executor* executor = nullptr;
};

struct BackwardOptions {
  /// They receive the inputs' gradients.
  std::optional<View> d_x{};
  std::optional<View> d_source{};
  Executor* executor = nullptr;
};

namespace layers {
struct Core;
}  // namespace layers

/// A copy of a layer shares its parameters. Any number of threads may run it forward at once.
/// A wrong argument throws std::invalid_argument before anything has changed.
class REGARD_API Layer {
 public:
  /// x (..., L, inputs) -> y (..., L, outputs), of any floating type. The work is done in float32.
  /// `y` may be `x`, but must not overlap it otherwise.
  void forward(const ConstView& x, const View& y, const ForwardOptions& options = {}) const;
  /// Adds to the parameters' gradients.
  void backward(Tape& tape, const ConstView& d_y, const BackwardOptions& options = {}) const;

  const std::vector<Parameter>& parameters() const;
  const Parameter& parameter(std::string_view name) const;

 private:
  friend class Embedding;
  friend class Linear;
  friend class Norm;
  friend class FeedForward;
  friend class MultiHeadAttention;
  friend class ResidualBlock;
  REGARD_PRIVATE explicit Layer(std::shared_ptr<const layers::Core> core);

  std::shared_ptr<const layers::Core> core_;
};

// Each layer draws its first weights from `random`, and stores its matrices as `dtype`: float32,
// or, if it will not be trained, bfloat16 or float16.

enum class Positions : std::uint8_t { none, learned, sinusoidal };

struct EmbeddingOptions {
  std::int64_t vocabulary = 0;
  std::int64_t width = 0;
  /// Multiplies a token's row, before its position's is added.
  double scale = 1;
  Positions positions = Positions::none;
  /// How many positions are learned.
  std::int64_t max_length = 0;
};

/// Its x holds integers, and has no last axis. Parameters: `weight`, and `positions` if learned.
class REGARD_API Embedding : public Layer {
 public:
  Embedding(const EmbeddingOptions& options, std::mt19937_64& random, DType dtype = DType::float32);
};

struct LinearOptions {
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  bool bias = true;
};

/// y = x · weightᵀ + bias
class REGARD_API Linear : public Layer {
 public:
  Linear(const LinearOptions& options, std::mt19937_64& random, DType dtype = DType::float32);
  /// Shares a matrix with another layer, as an output layer does with its embedding. It has no
  /// bias.
  explicit Linear(const Parameter& weight);
};

enum class NormKind : std::uint8_t { layer, rms };

struct NormOptions {
  std::int64_t width = 0;
  NormKind kind = NormKind::layer;
  double epsilon = 1e-5;
};

/// Parameters: `weight`, and for LayerNorm `bias`.
class REGARD_API Norm : public Layer {
 public:
  explicit Norm(const NormOptions& options);
};

struct FeedForwardOptions {
  std::int64_t width = 0;
  std::int64_t hidden = 0;
  Activation activation = Activation::gelu;
  bool gated = false;
  bool bias = true;
};

/// y = down(f(up(x))), or if gated down(f(gate(x)) · up(x)).
class REGARD_API FeedForward : public Layer {
 public:
  FeedForward(const FeedForwardOptions& options, std::mt19937_64& random,
              DType dtype = DType::float32);
};

struct MultiHeadAttentionOptions {
  std::int64_t width = 0;
  std::int64_t heads = 0;
  /// The defaults are `heads`, width / heads, and `width`.
  std::optional<std::int64_t> kv_heads{};
  std::optional<std::int64_t> head_dim{};
  std::optional<std::int64_t> source_width{};
  /// As in AttentionOptions.
  std::optional<double> scale{};
  bool causal = false;
  Window window{};
  std::optional<Rotary> rotary{};
  /// Of the projections `query`, `key` and `value`, and of `output`.
  bool bias = true;
  bool output_bias = true;
};

class REGARD_API MultiHeadAttention : public Layer {
 public:
  MultiHeadAttention(const MultiHeadAttentionOptions& options, std::mt19937_64& random,
                     DType dtype = DType::float32);
};

struct ResidualBlockOptions {
  MultiHeadAttentionOptions attention{};
  /// In these two, a `width` of 0 stands for that of `attention`.
  FeedForwardOptions feed_forward{};
  NormOptions norm{};
  /// x + f(norm(x)), and otherwise norm(x + f(x)).
  bool pre_norm = true;
};

/// Self-attention and then a feed-forward layer, each with a norm and a residual connection. They
/// are named `attention`, `attention_norm`, `feed_forward` and `feed_forward_norm`.
class REGARD_API ResidualBlock : public Layer {
 public:
  ResidualBlock(const ResidualBlockOptions& options, std::mt19937_64& random,
                DType dtype = DType::float32);
};

}  // namespace regard
