#include "model/probe.h"

#include "layers/loss.h"
#include "model/model_state.h"

namespace regard::model {
namespace {

Matrix watched_states(Pass& pass, const Network& network, Integers ids,
                      const layers::Watch& watch) {
  const int64_t offsets[] = {0, std::ssize(ids)};
  const Checker check("inspect");
  check.in_range("the number of tokens", std::ssize(ids), 1, layers::max_rows);
  network.check(check, ids, offsets);
  Batch batch(pass, offsets);
  batch.watch = &watch;
  return network.states(pass, ids, batch, batch.tokens());
}

}  // namespace

void Probe::embed(const Model& model, Integers ids, const layers::Watch& watch, float* out) {
  Pass pass(nullptr);
  model.state_->pooling.pool(watched_states(pass, *model.state_->network, ids, watch), out);
}

double Probe::loss(const Model& model, Integers ids, const layers::Watch& watch) {
  constexpr int64_t rows_at_once = 256;
  const Network& network = *model.state_->network;
  Pass pass(nullptr);
  const Matrix states = watched_states(pass, network, ids, watch);
  const Matrix logits = pass.temporary(rows_at_once, model.info().vocabulary);
  const int64_t predicted = states.rows - 1;
  double sum = 0;
  for (int64_t first = 0; first < predicted; first += rows_at_once) {
    const int64_t count = std::min(rows_at_once, predicted - first);
    network.logits(pass, states.part(first, count), logits.part(0, count));
    sum += static_cast<double>(count) *
           layers::cross_entropy(pass, logits.part(0, count), ids.subspan(first + 1, count), {});
  }
  return sum / static_cast<double>(predicted);
}

}  // namespace regard::model
