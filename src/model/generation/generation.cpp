#include "model/generation/repetition.h"
#include "model/generation/sampler.h"
#include "model/generation/stream.h"

namespace regard {

struct Generation::State {
  model::Stream stream;
  model::Sampler sampler;
  std::vector<int64_t> stop_tokens;
  std::vector<int64_t> prompt;
  std::vector<float> logits;
  model::RepetitionPenalty penalty{1, 0};
  int64_t read = 0;
  int64_t left = 0;  // The tokens that may still be given.
  std::optional<int64_t> last{};
  std::vector<int64_t> source{};  // Until it has been read.
};

Generation::Generation(const Model& model, std::span<const int64_t> prompt,
                       const GenerationOptions& options) {
  const Checker check("generate");
  if (prompt.empty()) check.refuse("the prompt has no tokens, expected at least one");
  const int64_t most = options.max_tokens.value_or(INT64_MAX);
  check.in_range("max_tokens", most, 0, INT64_MAX);
  state_ = std::make_unique<State>(
      State{.stream = {check, model, prompt, options},
            .sampler = {check, options},
            .stop_tokens = options.stop_tokens.value_or(model.info().stop_tokens),
            .prompt = {prompt.begin(), prompt.end()},
            .logits = std::vector<float>(model.info().vocabulary)});
  const model::GenerationSettings& settings = state_->stream.settings();
  if (settings.refusal) std::rethrow_exception(settings.refusal);
  if (model.info().has_encoder) {
    state_->source = std::exchange(state_->prompt, {settings.start_token});
    prompt = state_->prompt;
  }
  state_->penalty = {settings.repetition_penalty, model.info().vocabulary};
  for (const std::span<const int64_t> tokens : {std::span(options.earlier_tokens), prompt}) {
    for (const int64_t token : tokens) {
      check.in_range("a token id", token, 0, model.info().vocabulary - 1);
      state_->penalty.count(token);
    }
  }
  // The last position that the window has still predicts a token.
  const std::optional<int64_t> room = state_->stream.room();
  state_->left = room ? std::min(most, *room + 1 - std::ssize(prompt)) : most;
}

Generation::~Generation() = default;

int64_t Generation::read_prompt() {
  State& state = *state_;
  if (!state.source.empty()) state.stream.read_source(state.source);
  state.source.clear();
  const auto unread = std::span(state.prompt).subspan(state.read);
  if (!unread.empty()) state.read += state.stream.feed(unread, 1, state.logits.data());
  return std::ssize(state.prompt) - state.read;
}

std::optional<int64_t> Generation::next() {
  State& state = *state_;
  while (read_prompt() > 0) continue;
  if (state.left == 0) return std::nullopt;
  if (state.last) state.stream.feed({&*state.last, 1}, 1, state.logits.data());
  state.last.reset();
  state.penalty.apply(state.logits);
  const int64_t token = state.sampler.choose(state.logits);
  state.penalty.count(token);
  const bool stops = std::ranges::count(state.stop_tokens, token) > 0;
  state.left = stops ? 0 : state.left - 1;
  if (!stops) state.last = token;
  return state.last;
}

}  // namespace regard
