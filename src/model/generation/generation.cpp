#include <deque>

#include "model/generation/scheduler.h"

namespace regard {

struct Generation::State {
  /// The caller's cache must not get ahead of the tokens given, as it would with drafts.
  State(const Model& model, const GenerationOptions& options)
      : scheduler(Checker("generate"), model,
                  {.drafts = options.cache == nullptr, .executor = options.executor},
                  {options.cache, options.window, options.tolerance, options.report}) {}

  void step() {
    for (EngineEvent& event : scheduler.step()) events.push_back(std::move(event));
  }

  model::Scheduler scheduler;
  int64_t request = 0;
  std::deque<EngineEvent> events;
};

Generation::Generation(const Model& model, std::span<const int64_t> prompt,
                       const GenerationOptions& options)
    : state_(std::make_unique<State>(model, options)) {
  state_->request = state_->scheduler.submit(prompt,
                                             {.max_tokens = options.max_tokens,
                                              .temperature = options.temperature,
                                              .top_k = options.top_k,
                                              .top_p = options.top_p,
                                              .seed = options.seed,
                                              .stop_tokens = options.stop_tokens},
                                             {options.sequence, options.earlier_tokens});
}

Generation::~Generation() = default;

int64_t Generation::read_prompt() {
  if (state_->scheduler.unread_prompt(state_->request) > 0) state_->step();
  return state_->scheduler.unread_prompt(state_->request);
}

std::optional<int64_t> Generation::next() {
  std::deque<EngineEvent>& events = state_->events;
  while (events.empty() && state_->scheduler.busy()) state_->step();
  if (events.empty()) return std::nullopt;
  if (events.front().error) std::rethrow_exception(events.front().error);
  const std::optional<int64_t> token = events.front().token;
  events.pop_front();
  return token;
}

}  // namespace regard
