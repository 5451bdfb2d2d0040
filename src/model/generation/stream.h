// Feeds a model tokens through a cache, which under a window never fills.
#pragma once

#include "base/errors.h"
#include "model/files/use_settings.h"
#include "regard/model.h"

namespace regard::model {

class Stream {
 public:
  /// Refuses what it could not do with `ids`, the first tokens.
  Stream(const Checker& check, const Model& model, std::span<const std::int64_t> ids,
         const GenerationOptions& options);

  const GenerationSettings& settings() const;

  /// For a model with an encoder, before all else.
  void read_source(std::span<const std::int64_t> ids);

  /// How many more tokens fit in the model's window, or nothing if there is no end.
  std::optional<std::int64_t> room() const;

  /// Reads as many of `ids` as fit at once, and returns their number. The logits of the last `rows`
  /// of `ids` go to `logits`, as far as they were read.
  std::int64_t feed(std::span<const std::int64_t> ids, std::int64_t rows, float* logits);

 private:
  std::int64_t length() const { return place_.cache->length(place_.sequence); }

  Model model_;
  std::unique_ptr<KVCache> own_cache_;
  std::optional<KVCache> sources_;
  LogitsOptions place_;
  std::optional<std::int64_t> window_;
  EvictOptions eviction_;
};

}  // namespace regard::model
