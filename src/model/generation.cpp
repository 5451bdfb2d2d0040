#include "model/model_state.h"
#include "model/sampler.h"

namespace regard {

struct Generation::State {
  Model model;
  model::Sampler sampler;
  std::vector<int64_t> stop_tokens;
  std::vector<int64_t> prompt;
  std::optional<KVCache> own_cache{};
  LogitsOptions place{};
  int64_t part = 0;  // The tokens that `read` takes at once.
  int64_t read = 0;
  int64_t left = 0;  // The tokens that may still be given.
  std::optional<int64_t> last{};
  std::vector<float> logits{};

  void run(std::span<const int64_t> ids, bool wants_logits) {
    model.logits(ids, {logits.data(), {wants_logits ? 1 : 0, std::ssize(logits)}}, place);
  }
};

Generation::Generation(const Model& model, std::span<const int64_t> prompt,
                       const GenerationOptions& options) {
  const Checker check("generate");
  const ModelInfo& info = model.info();
  if (!info.generates) {
    check.refuse("the model is a ", model.state_->network->architecture().name,
                 ", expected one that predicts the next token");
  }
  if (prompt.empty()) check.refuse("the prompt has no tokens, expected at least one");
  check.in_range("max_tokens", options.max_tokens.value_or(0), 0, INT64_MAX);
  state_ =
      std::make_unique<State>(State{.model = model,
                                    .sampler = {check, options},
                                    .stop_tokens = options.stop_tokens.value_or(info.stop_tokens),
                                    .prompt = {prompt.begin(), prompt.end()}});
  State& state = *state_;
  state.place = {options.cache, options.sequence, options.executor};
  if (options.cache == nullptr) {
    state.place.cache = &state.own_cache.emplace(model.cache_options());
    state.place.sequence = state.own_cache->new_sequence();
  }
  model.state_->check_sequence(check, prompt, state.place);

  // The last position that the window has still predicts a token.
  const int64_t room =
      info.max_length + 1 - state.place.cache->length(state.place.sequence) - std::ssize(prompt);
  state.left = std::min(options.max_tokens.value_or(room), room);
  state.logits.resize(info.vocabulary);
  // Even parts of some seconds at most, with enough rows to make reading the weights cheap.
  const int64_t most = std::clamp<int64_t>((int64_t{1} << 38) / info.weight_bytes, 192, 1024);
  state.part = ceil_div(std::ssize(prompt), ceil_div(std::ssize(prompt), most));
}

Generation::~Generation() = default;

int64_t Generation::read() {
  State& state = *state_;
  const int64_t unread = std::ssize(state.prompt) - state.read;
  const int64_t count = std::min(unread, state.part);
  if (count > 0) state.run(std::span(state.prompt).subspan(state.read, count), count == unread);
  state.read += count;
  return unread - count;
}

std::optional<int64_t> Generation::next() {
  State& state = *state_;
  while (read() > 0) continue;
  if (state.left == 0) return std::nullopt;
  if (state.last) state.run({&*state.last, 1}, true);
  state.last.reset();
  const int64_t token = state.sampler.choose(state.logits);
  const bool stops = std::ranges::count(state.stop_tokens, token) > 0;
  state.left = stops ? 0 : state.left - 1;
  if (!stops) state.last = token;
  return state.last;
}

}  // namespace regard
