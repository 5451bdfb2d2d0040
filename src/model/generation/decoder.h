// Feeds a model tokens through a cache, for any number of sequences at once.
#pragma once

#include "base/errors.h"
#include "layers/batch.h"
#include "model/files/use_settings.h"
#include "regard/engine.h"

namespace regard::model {

using layers::Integers;

/// What only a generation that runs alone can have, as in GenerationOptions.
struct SoloOptions {
  KVCache* cache = nullptr;
  std::optional<int64_t> window{};
  double tolerance = 0;
  SkipReport* report = nullptr;
};

/// Tokens that continue some sequences.
struct Feed {
  /// The logits of the last `rows` of them are wanted. Without an encoder, `source` is not used.
  void add(int64_t sequence, int64_t source, Integers tokens, int64_t rows,
           layers::TokenRange range = {}) {
    in_int8.push_back(range);
    sequences.push_back(sequence);
    sources.push_back(source);
    ids.insert(ids.end(), tokens.begin(), tokens.end());
    offsets.push_back(std::ssize(ids));
    wanted.push_back(wanted.back() + rows);
  }

  std::vector<int64_t> sequences, sources, ids;
  std::vector<layers::TokenRange> in_int8;
  std::vector<int64_t> offsets{0}, wanted{0};
};

class Decoder {
 public:
  Decoder(const Checker& check, const Model& model, const EngineOptions& options,
          const SoloOptions& solo);

  const ModelInfo& info() const { return model_.info(); }
  const GenerationSettings& settings() const;
  /// See long_prompts.h.
  int64_t exact_tokens() const;
  const SoloOptions& solo() const { return solo_; }
  KVCache& cache() { return solo_.cache != nullptr ? *solo_.cache : own_cache_; }
  /// The keys and values of what an encoder has read.
  KVCache& sources() { return sources_; }

  /// What both caches take,
  int64_t bytes_used() const;
  /// and at most how much more for tokens [begin, end) of a sequence that has no page for them.
  int64_t bytes_for(int64_t begin, int64_t end) const;
  /// Tokens that take some seconds at most, and are enough to make reading the weights cheap.
  int64_t tokens_at_once() const;

  /// Refuses ids that could not continue a sequence of the caller's cache, or else begin one.
  void check(Integers ids, int64_t sequence) const;
  /// Under a window, evicts tokens if it is full. Returns how many can be read at once.
  int64_t make_room(int64_t sequence);
  /// Returns a new sequence of `sources`.
  int64_t read_source(Integers ids);
  /// The rows of logits, which last until the next call. If it throws, the cache is as it was.
  layers::Matrix read(const Feed& feed);

 private:
  void prepare_window();

  Checker check_;
  Model model_;
  SoloOptions solo_;
  Executor* executor_;
  bool invariant_;
  KVCache own_cache_;
  KVCache sources_;
  EvictOptions eviction_;
  std::vector<float> logits_;
};

}  // namespace regard::model
