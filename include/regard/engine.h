// Many generations at once on one model. Link regard::model. docs/engine.md describes it.
// Set all options by name: later releases may add fields between them.
#pragma once

#include <exception>
#include <functional>

#include "regard/model.h"

namespace regard {

struct EngineOptions {
  /// The budget for keys and values. Only a request that runs alone may pass it. The default is
  /// 1 GiB, or the size of the weights if that is more.
  std::optional<std::int64_t> cache_bytes{};
  /// The default is float32, or float16 if the model is quantised.
  std::optional<DType> cache_dtype{};
  /// Further requests wait.
  std::int64_t max_running = 64;
  /// Whether to guess tokens from a request's earlier text, and check several at once.
  bool drafts = true;
  /// Without it long contexts decode faster, but a request's tokens may depend on the load.
  bool invariant = true;
  Executor* executor = nullptr;
};

struct RequestOptions {
  /// These six are as in GenerationOptions.
  std::optional<std::int64_t> max_tokens{};
  double temperature = 0;
  std::optional<std::int64_t> top_k{};
  double top_p = 1;
  std::optional<std::uint64_t> seed{};
  std::optional<std::vector<std::int64_t>> stop_tokens{};
  /// Keeps the tokens that are at least this share as likely as the likeliest.
  double min_p = 0;
  /// Added to the logits of these tokens, before the penalties.
  std::map<std::int64_t, double> logit_bias{};
  /// Divides the positive logits of the tokens that have occurred, in the prompt too, and
  /// multiplies the others of them. The default is the model's.
  std::optional<double> repetition_penalty{};
  /// Subtracted from the logit of a token that the request has made: once, and for each time.
  double presence_penalty = 0;
  double frequency_penalty = 0;
  /// Asks for each token's log-probability, and for those of so many of the likeliest tokens.
  std::optional<std::int64_t> logprobs{};
  /// Called once before each token, within `step`, with those made so far. It sets bit t % 32 of
  /// `allowed[t / 32]` for each token t that may follow. If it sets none, the request stops.
  std::function<void(std::span<const std::int64_t> made, std::span<std::uint32_t> allowed)>
      constraint{};
};

/// By the model's own logits, before any option changes them.
struct TokenLogprob {
  std::int64_t token = 0;
  float logprob = 0;
};

enum class FinishReason : std::uint8_t { stop, length, error };

/// A request's next token, its end, or both.
struct EngineEvent {
  std::int64_t request = 0;
  /// A stop token is not given.
  std::optional<std::int64_t> token{};
  /// If they were asked for: the token's, and then those of the likeliest, in falling order.
  std::vector<TokenLogprob> logprobs{};
  std::optional<FinishReason> finish{};
  /// What its constraint threw, or the refusal of logits that are not numbers.
  std::exception_ptr error{};
  /// How many of the prompt's tokens were cached already.
  std::int64_t cached_tokens = 0;
};

struct EngineStatus {
  std::int64_t running = 0;
  std::int64_t waiting = 0;
  /// Of running requests and cached prefixes.
  std::int64_t cache_bytes = 0;
  /// Since the start: the times that a request was set aside, and the tokens of drafts.
  std::int64_t set_aside = 0;
  std::int64_t drafted = 0;
  std::int64_t drafts_accepted = 0;
};

namespace model {
class Scheduler;
}  // namespace model

/// A request gets the same tokens whatever else runs, whatever is cached, and with or without
/// drafts. One thread at a time may use an engine, and a constraint may not.
class REGARD_API Engine {
 public:
  explicit Engine(const Model& model, const EngineOptions& options = {});
  Engine(Engine&& other) noexcept;
  Engine& operator=(Engine&& other) noexcept;
  ~Engine();

  /// Checks a request, and returns its id. No id is used twice. For a model with an encoder, the
  /// prompt is the source.
  std::int64_t submit(std::span<const std::int64_t> prompt, const RequestOptions& options = {});

  /// Runs the model once. While it only reads prompts there are no events. If it throws, no request
  /// has lost or gained a token.
  std::vector<EngineEvent> step();
  /// Whether any request runs or waits.
  bool busy() const;

  /// Both end a request without an event, unless it has ended. `cancel` frees its pages, and
  /// `finish` keeps them as a prefix, as an ordinary end does.
  void cancel(std::int64_t request);
  void finish(std::int64_t request);

  /// Frees the pages that no running request has.
  void forget_prefixes();
  EngineStatus status() const;

 private:
  std::unique_ptr<model::Scheduler> scheduler_;
};

}  // namespace regard
