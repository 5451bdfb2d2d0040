#include "model/generation/decoder.h"

#include "cache/page_layout.h"
#include "model/model_state.h"

namespace regard::model {
namespace {

KVCacheOptions own_cache_options(const Model& model, const EngineOptions& options,
                                 const SoloOptions& solo) {
  const DType usual = model.info().quantization.empty() ? DType::float32 : DType::float16;
  return model.cache_options(solo.cache != nullptr ? solo.cache->options().dtype
                                                   : options.cache_dtype.value_or(usual));
}

}  // namespace

Decoder::Decoder(const Checker& check, const Model& model, const EngineOptions& options,
                 const SoloOptions& solo)
    : check_(check),
      model_(model),
      solo_(solo),
      executor_(options.executor),
      invariant_(options.invariant),
      own_cache_(own_cache_options(model, options, solo)),
      sources_(own_cache_.options()) {
  if (!info().generates) {
    check.refuse("the model is a ", model.state_->network->architecture().name,
                 ", expected one that predicts the next token");
  }
  if (settings().refusal) std::rethrow_exception(settings().refusal);
  if (solo.window) prepare_window();
}

void Decoder::prepare_window() {
  const Network& network = *model_.state_->network;
  eviction_ = {.rotary = network.architecture().first().attention.rotary, .executor = executor_};
  if (!eviction_.rotary) check_.refuse("window is given, expected none without rotary positions");
  if (!network.rotates_alike())
    check_.refuse("window is given, expected none where layers differ in their rotary positions");
  int64_t longest = info().max_length;
  for (const int64_t own : cache().options().windows)
    longest = own == 0 ? longest : std::min(longest, own);
  check_.in_range("window", *solo_.window, 2 * eviction_.first, longest);
  // Each eviction moves the whole window, and rounds its keys once more.
  eviction_.recent = *solo_.window - eviction_.first - *solo_.window / 8;
}

const GenerationSettings& Decoder::settings() const {
  return model_.state_->generation;
}

int64_t Decoder::exact_tokens() const {
  return model_.state_->exact_tokens;
}

int64_t Decoder::bytes_used() const {
  return (solo_.cache != nullptr ? *solo_.cache : own_cache_).bytes_used() + sources_.bytes_used();
}

int64_t Decoder::bytes_for(int64_t begin, int64_t end) const {
  const KVCacheOptions& options = own_cache_.options();
  return (ceil_div(end, options.page_size) - begin / options.page_size) *
         PageLayout(options, options.layers).page_bytes();
}

int64_t Decoder::tokens_at_once() const {
  return std::clamp<int64_t>((int64_t{1} << 38) / info().weight_bytes, 192, 1024);
}

void Decoder::check(Integers ids, int64_t sequence) const {
  for (const int64_t id : ids) check_.in_range("a token id", id, 0, info().vocabulary - 1);
  if (info().has_encoder && solo_.cache != nullptr && solo_.cache->length(sequence) > 0)
    check_.refuse("the cache's sequence has tokens, expected none for a model with an encoder");
  model_.state_->check_sequence(
      check_, solo_.window ? Integers() : ids,
      {.cache = solo_.cache, .sequence = sequence, .tolerance = solo_.tolerance});
}

int64_t Decoder::make_room(int64_t sequence) {
  if (!solo_.window) return INT64_MAX;
  if (cache().length(sequence) >= *solo_.window) cache().evict(sequence, eviction_);
  return *solo_.window - cache().length(sequence);
}

int64_t Decoder::read_source(Integers ids) {
  Pass pass(executor_);
  return model_.state_->read_source(pass, ids, sources_);
}

Matrix Decoder::read(const Feed& feed) {
  const layers::Continued continued{&cache(), feed.sequences};
  // The owner of a cache may have changed it since the last step.
  if (solo_.cache != nullptr)
    model_.state_->network->check(check_, feed.ids, feed.offsets, continued);
  const int64_t pitch = cpu::packed_pitch(static_cast<int>(info().vocabulary));
  const int64_t rows = feed.wanted.back();
  logits_.resize(std::max<int64_t>(std::ssize(logits_), rows * pitch));
  const Matrix logits{logits_.data(), rows, info().vocabulary, pitch};
  Pass pass(executor_);
  Batch batch(pass, feed.offsets, continued);
  batch.tolerance = solo_.tolerance;
  batch.in_int8 = feed.in_int8;
  batch.invariant = invariant_;
  batch.report = solo_.report;
  if (info().has_encoder) batch.sources = {&sources_, feed.sources};
  model_.state_->continue_sequences(pass, feed.ids, batch, feed.wanted, logits);
  return logits;
}

}  // namespace regard::model
