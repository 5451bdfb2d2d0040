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

void Probe::last_logits(const Model& model, Integers ids, Integers offsets,
                        const layers::Watch& watch, bool whole, float* out) {
  const Network& network = *model.state_->network;
  const Checker check("inspect");
  network.check(check, ids, offsets);
  if (!model.info().generates || model.info().has_encoder ||
      std::ranges::adjacent_find(offsets) != offsets.end()) {
    check.refuse("a text is empty or the model is no decoder, expected a next token to predict");
  }
  Pass pass(nullptr);
  Batch batch(pass, offsets);
  batch.watch = &watch;
  const Wanted last{layers::even_offsets(pass, batch.sequences(), 1)};
  const Matrix states = network.states(pass, ids, batch, whole ? Wanted{batch.offsets} : last);
  for (int64_t text = 0; whole && text < batch.sequences(); ++text) {
    std::memmove(states.row(text), states.row(offsets[text + 1] - 1),
                 states.columns * sizeof(float));
  }
  const Matrix logits = pass.temporary(batch.sequences(), model.info().vocabulary);
  network.logits(pass, states.part(0, logits.rows), logits);
  for (int64_t text = 0; text < logits.rows; ++text) {
    std::copy_n(logits.row(text), logits.columns, out + text * logits.columns);
  }
}

double Probe::attribute(const Model& model, Integers ids, const std::map<int64_t, float>& factors,
                        float* shares) {
  const ModelInfo& info = model.info();
  for (const auto& [token, factor] : factors) {
    Checker("attribute").in_range("the token", token, 0, info.vocabulary - 1);
  }
  const int64_t width = info.heads * info.head_dim;
  std::vector<float> mixed(info.layers * width);
  std::vector<float> last(info.width);
  const layers::Watch watch{
      .heads =
          [&](const layers::Watch::Heads& heads) {
            const auto* rows = static_cast<const float*>(heads.out.data());
            std::copy_n(rows + (heads.out.shape()[0] - 1) * heads.out.strides()[0], width,
                        &mixed[heads.layer * width]);
          },
      .states = [&](int64_t /*layer*/,
                    const Matrix& x) { std::copy_n(x.row(x.rows - 1), x.columns, last.begin()); }};
  const int64_t offsets[] = {0, std::ssize(ids)};
  std::vector<float> logits(info.vocabulary);
  last_logits(model, ids, offsets, watch, false, logits.data());
  Pass pass(nullptr);
  model.state_->network->share_logits(pass, factors, {mixed.data(), info.layers, width, width},
                                      last.data(), shares);
  double total = 0;
  for (const auto& [token, factor] : factors) total += double{factor} * logits[token];
  return total;
}

void Probe::read_target(const Model& model, Integers source, Integers target,
                        const layers::Watch& watch) {
  const Network& network = *model.state_->network;
  const Checker check("inspect");
  if (!model.info().has_encoder || source.empty() || target.empty()) {
    check.refuse("target is given, expected it only with a text for a model's encoder");
  }
  std::vector<int64_t> ids{model.state_->generation.start_token};
  ids.insert(ids.end(), target.begin(), target.end() - 1);
  const int64_t source_offsets[] = {0, std::ssize(source)};
  const int64_t offsets[] = {0, std::ssize(ids)};
  network.check(check, source, source_offsets);
  network.check(check, ids, offsets);
  Pass pass(nullptr);
  KVCache sources(model.cache_options());
  const int64_t sequence = model.state_->read_source(pass, source, sources);
  Batch batch(pass, offsets);
  batch.sources = {&sources, {&sequence, 1}};
  batch.watch = &watch;
  network.states(pass, ids, batch, {batch.offsets});
}

std::vector<double> Probe::stream_losses(const Model& model, Integers ids,
                                         const SoloOptions& options) {
  constexpr int64_t rows_at_once = 256;
  Decoder decoder(Checker("losses"), model, {}, options);
  decoder.check(ids, 0);
  std::vector<double> losses;
  while (std::ssize(losses) + 1 < std::ssize(ids)) {
    const int64_t count = std::min<int64_t>(
        {rows_at_once, std::ssize(ids) - 1 - std::ssize(losses), decoder.make_room(0)});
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
