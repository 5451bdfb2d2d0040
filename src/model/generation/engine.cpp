#include "regard/engine.h"

#include "model/generation/scheduler.h"

namespace regard {

Engine::Engine(const Model& model, const EngineOptions& options)
    : scheduler_(std::make_unique<model::Scheduler>(Checker("Engine"), model, options)) {}
Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;
Engine::~Engine() = default;

int64_t Engine::submit(std::span<const int64_t> prompt, const RequestOptions& options) {
  return scheduler_->submit(prompt, options);
}

std::vector<EngineEvent> Engine::step() {
  return scheduler_->step();
}

bool Engine::busy() const {
  return scheduler_->busy();
}

void Engine::cancel(int64_t request) {
  scheduler_->end(request, false);
}

void Engine::finish(int64_t request) {
  scheduler_->end(request, true);
}

void Engine::forget_prefixes() {
  scheduler_->forget_prefixes();
}

EngineStatus Engine::status() const {
  return scheduler_->status();
}

}  // namespace regard
