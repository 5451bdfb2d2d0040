// One request: its tokens, how it chooses the next, and where it stands in the cache.
#pragma once

#include "model/generation/decoder.h"
#include "model/generation/drafter.h"
#include "model/generation/penalties.h"
#include "model/generation/sampler.h"

namespace regard::model {

/// Where a request begins in a cache of the caller's.
struct Start {
  int64_t sequence = 0;
  Integers earlier_tokens{};  // That it holds, for the repetition penalty and for drafts.
};

class Request {
 public:
  Request(const Checker& check, const Decoder& decoder, int64_t id, Integers prompt,
          const RequestOptions& options, const Start& start);

  /// The prompt's, and then those made.
  Integers tokens() const { return tokens_; }
  /// The first `count` tokens, or as many of them as have the keys and values that a prompt would
  /// give them. Those that it made attend exactly, and a long prompt's may not.
  Integers as_prompt(int64_t count) const {
    return tokens().first(std::min(count, std::max(prompt_end_, exact_tokens_)));
  }
  /// Which of the next `count` tokens attend in int8, after `length` in the cache.
  layers::TokenRange in_int8(int64_t count, int64_t length) const {
    return {std::max<int64_t>(exact_tokens_ - length, 0), std::min(count, prompt_end_ - read)};
  }
  /// What the encoder reads, if there is one.
  Integers source() const { return source_; }
  int64_t unread() const { return std::ssize(tokens_) - read; }
  bool has_made() const { return std::ssize(tokens_) > prompt_end_; }
  /// Whether all that is unread is the last token that it made.
  bool generates() const { return has_made() && unread() == 1; }

  Integers draft(int64_t most) const;

  /// Chooses a token from each row of logits, as long as the one before it was the draft's. The
  /// rows are overwritten. Returns how many of the draft's tokens now count as read.
  int64_t advance(const layers::Matrix& logits, Integers draft, SamplingScratch& scratch,
                  std::vector<EngineEvent>& events);

  int64_t id;
  int64_t read = 0;  // So many of its tokens are in the cache, or were evicted from it.
  std::optional<int64_t> sequence;
  std::optional<int64_t> source_sequence;
  bool shares_last_page = false;
  int64_t cached_tokens = 0;

 private:
  /// Hides the tokens that the constraint rules out, and returns whether any is left.
  bool constrain(std::span<float> logits, std::vector<std::uint32_t>& allowed) const;
  void choose(std::span<float> logits, SamplingScratch& scratch, EngineEvent& event);

  std::vector<int64_t> tokens_;
  std::vector<int64_t> source_;
  int64_t prompt_end_ = 0;
  int64_t exact_tokens_ = 0;
  int64_t left_;  // The tokens that it may still make.
  std::vector<int64_t> stop_tokens_;
  std::optional<int64_t> logprobs_;
  decltype(RequestOptions::constraint) constraint_;
  Penalties penalties_;
  Sampler sampler_;
  Drafter drafter_;
};

}  // namespace regard::model
