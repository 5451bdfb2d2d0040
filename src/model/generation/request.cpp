#include "model/generation/request.h"

#include <limits>

namespace regard::model {

Request::Request(const Checker& check, const Decoder& decoder, int64_t id, Integers prompt,
                 const RequestOptions& options, const Start& start)
    : id(id),
      left_(options.max_tokens.value_or(INT64_MAX)),
      stop_tokens_(options.stop_tokens.value_or(decoder.info().stop_tokens)),
      logprobs_(options.logprobs),
      constraint_(options.constraint),
      penalties_(check, options, decoder.settings().repetition_penalty, decoder.info().vocabulary),
      sampler_(check, options) {
  const ModelInfo& info = decoder.info();
  if (prompt.empty()) check.refuse("the prompt has no tokens, expected at least one");
  check.in_range("max_tokens", left_, 0, INT64_MAX);
  check.in_range("logprobs", logprobs_.value_or(0), 0, INT32_MAX);
  decoder.check(prompt, start.sequence);
  const KVCache* cache = decoder.solo().cache;
  if (cache != nullptr) {
    sequence = start.sequence;
    tokens_.assign(start.earlier_tokens.begin(), start.earlier_tokens.end());
    read = std::ssize(tokens_);
  }
  if (info.has_encoder) {
    source_.assign(prompt.begin(), prompt.end());
    tokens_.push_back(decoder.settings().start_token);
  } else {
    tokens_.insert(tokens_.end(), prompt.begin(), prompt.end());
  }
  for (const Integers tokens : {start.earlier_tokens, Integers(tokens_)}) {
    for (const int64_t token : tokens) check.in_range("a token id", token, 0, info.vocabulary - 1);
    penalties_.count_prompt(tokens);
  }
  prompt_end_ = std::ssize(tokens_);
  exact_tokens_ = decoder.exact_tokens();
  const int64_t length = (cache != nullptr ? cache->length(start.sequence) : 0) + unread();
  // The last position that the model has still predicts a token.
  if (!decoder.solo().window) left_ = std::min(left_, info.max_length + 1 - length);
}

Integers Request::draft(int64_t most) const {
  return drafter_.draft(tokens_, source_.empty() ? tokens_ : source_, std::min(most, left_ - 1));
}

bool Request::constrain(std::span<float> logits, std::vector<std::uint32_t>& allowed) const {
  allowed.assign(ceil_div(std::ssize(logits), 32), 0);
  constraint_(tokens().subspan(prompt_end_), allowed);
  bool any = false;
  for (std::size_t token = 0; token < logits.size(); ++token) {
    const bool may_follow = (allowed[token / 32] >> token % 32 & 1) != 0;
    any |= may_follow;
    if (!may_follow) logits[token] = -std::numeric_limits<float>::infinity();
  }
  return any;
}

void Request::choose(std::span<float> logits, SamplingScratch& scratch, EngineEvent& event) {
  event.finish = left_ == 0 ? FinishReason::length : FinishReason::stop;
  if (left_ == 0) return;
  if (logprobs_) scratch.unchanged.assign(logits.begin(), logits.end());
  penalties_.apply(logits);
  if (constraint_ && !constrain(logits, scratch.allowed)) return;
  const int64_t token = sampler_.choose(logits, scratch);
  if (std::ranges::count(stop_tokens_, token) > 0) return;
  if (logprobs_) event.logprobs = log_probabilities(scratch.unchanged, token, *logprobs_);
  penalties_.count_made(token);
  tokens_.push_back(token);
  event.token = token;
  event.finish = --left_ == 0 ? std::optional(FinishReason::length) : std::nullopt;
}

int64_t Request::advance(const layers::Matrix& logits, Integers draft, SamplingScratch& scratch,
                         std::vector<EngineEvent>& events) {
  int64_t accepted = 0;
  for (;; ++accepted, ++read) {
    EngineEvent& event =
        events.emplace_back(EngineEvent{.request = id, .cached_tokens = cached_tokens});
    try {
      choose({logits.row(accepted), static_cast<std::size_t>(logits.columns)}, scratch, event);
    } catch (...) {
      event.finish = FinishReason::error;
      event.error = std::current_exception();
    }
    if (event.finish || accepted == std::ssize(draft) || event.token != draft[accepted]) break;
  }
  if (!draft.empty()) drafter_.learn(accepted);
  return accepted;
}

}  // namespace regard::model
