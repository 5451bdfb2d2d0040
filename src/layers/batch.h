// How the rows that a layer takes divide into sequences, and where each stands in its own.
#pragma once

#include <functional>
#include <span>

#include "base/errors.h"
#include "layers/pass.h"
#include "regard/kv_cache.h"

namespace regard::layers {

using Integers = std::span<const int64_t>;

/// Sequences of a cache that a batch continues.
struct Continued {
  KVCache* cache = nullptr;
  Integers sequences{};
};

/// Looks into a forward pass, or meddles with it.
struct Watch {
  /// Each is (tokens, heads, head size). In the last layer, q and out have only the wanted rows.
  struct Heads {
    int64_t layer;
    ConstView q, k, v;
    View out;
    const AttentionOptions& options;
  };

  /// Gets each layer's self-attention in turn, and may change its output.
  std::function<void(const Heads&)> heads{};
  /// The same for cross-attention, in a batch of one sequence.
  std::function<void(const Heads&)> cross_heads{};
  /// Gets each layer's input and then the last one's output, and may change them.
  std::function<void(int64_t layer, const Matrix& x)> states{};
  /// The layers before it are left out, so `states` must supply its input.
  int64_t first_layer = 0;
};

/// The rows of a batch whose results are wanted: the last few of each sequence, or the first few.
struct Wanted {
  /// B + 1 offsets, as if only those rows were packed.
  Integers offsets;
  bool leading = false;
};

/// Some of a sequence's tokens in a batch.
struct TokenRange {
  int64_t begin = 0;
  int64_t end = 0;
};

struct Batch {
  /// Copies the offsets. Positions go on from the cache's lengths in `layer`.
  Batch(Pass& pass, Integers given, const Continued& continued = {}, int64_t layer = 0);

  int64_t sequences() const { return std::ssize(offsets) - 1; }
  int64_t tokens() const { return offsets.back(); }
  /// A temporary with the wanted rows of `all`. If those are all, or it is not given, that itself.
  ConstMatrix select(Pass& pass, const ConstMatrix& all, const Wanted& wanted) const;

  Integers offsets;
  std::span<int64_t> positions;  // One for each token.
  Continued continued;
  /// For cross-attention: each sequence's source, as keys and values.
  Continued sources{};
  /// For a model that has them: one for each token, or else all are 0.
  Integers token_types{};
  std::optional<ConstView> relative_bias{};
  /// For rotary positions: each token's cosines, and then its sines.
  ConstMatrix angles{};
  const Watch* watch = nullptr;
  double tolerance = 0;
  /// None, or for each sequence the tokens that attend under `Precision::int8`.
  std::span<const TokenRange> in_int8{};
  bool invariant = true;  // See Problem.
  SkipReport* report = nullptr;
};

inline ConstView view_of(Integers values) {
  return {values.data(), {std::ssize(values)}};
}

/// For sequences of one length. The pass keeps them.
Integers even_offsets(Pass& pass, int64_t sequences, int64_t length);

/// Refuses offsets that do not rise from 0 to `tokens`.
void check_offsets(const Checker& check, Checker::Name name, Integers offsets, int64_t tokens);

/// Unless `keep` is called, gives the cache's sequences their earlier lengths again at its end, in
/// `layers` layers from `first_layer` on.
class Rollback {
 public:
  Rollback(Pass& pass, const Continued& continued, int64_t first_layer, int64_t layers);
  Rollback(const Rollback&) = delete;
  Rollback& operator=(const Rollback&) = delete;
  ~Rollback();

  void keep() { continued_.sequences = {}; }

 private:
  Continued continued_;
  int64_t first_layer_;
  int64_t layers_;
  int64_t* lengths_;
};

}  // namespace regard::layers
