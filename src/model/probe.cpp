#include "model/probe.h"

#include "layers/training/loss.h"
#include "model/model_state.h"

namespace regard::model {
namespace {

Matrix watched_states(Pass& pass, const Network& network, Integers ids,
                      const layers::Watch& watch) {
  const int64_t offsets[] = {0, std::ssize(ids)};
  const Checker check("inspect");
  check.in_range("the number of tokens", std::ssize(ids), 1, layers::max_rows);
  network.check(check, ids, offsets);
  check.in_range("the head", watch.silenced_head, 0,
                 network.architecture().first().attention.heads - 1);
  Batch batch(pass, offsets);
  batch.watch = &watch;
  return network.text_states(pass, ids, batch);
}

}  // namespace

void Probe::embed(const Model& model, Integers ids, const layers::Watch& watch, float* out) {
  Pass pass(nullptr);
  const int64_t offsets[] = {0, std::ssize(ids)};
  const Matrix row = model.state_->embedding.embed(
      pass, watched_states(pass, *model.state_->network, ids, watch), offsets, 0);
  std::copy_n(row.data, row.columns, out);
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

std::vector<double> Probe::stream_losses(const Model& model, Integers ids,
                                         const SoloOptions& options) {
  constexpr int64_t rows_at_once = 256;
  Decoder decoder(Checker("losses"), model, {}, options);
  decoder.check(ids, 0);
  std::vector<double> losses;
  while (std::ssize(losses) + 1 < std::ssize(ids)) {
    const int64_t count =
        std::min({rows_at_once, std::ssize(ids) - 1 - std::ssize(losses), decoder.make_room(0)});
    Feed feed;
    feed.add(0, 0, ids.subspan(losses.size(), count), count);
    const Matrix logits = decoder.read(feed);
    Pass pass(nullptr);
    for (int64_t row = 0; row < count; ++row) {
      losses.push_back(
          layers::cross_entropy(pass, logits.part(row, 1), ids.subspan(losses.size() + 1, 1), {}));
    }
  }
  return losses;
}

}  // namespace regard::model
