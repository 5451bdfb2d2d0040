#include "model/generation/stream.h"

#include "model/model_state.h"

namespace regard::model {

Stream::Stream(const Checker& check, const Model& model, Integers ids,
               const GenerationOptions& options)
    : model_(model),
      place_{.cache = options.cache,
             .sequence = options.sequence,
             .tolerance = options.tolerance,
             .report = options.report,
             .executor = options.executor},
      window_(options.window) {
  const Architecture& architecture = model.state_->network->architecture();
  if (!model.info().generates) {
    check.refuse("the model is a ", architecture.name,
                 ", expected one that predicts the next token");
  }
  if (model.info().has_encoder && options.cache != nullptr &&
      options.cache->length(options.sequence) > 0) {
    check.refuse("the cache's sequence has tokens, expected none for a model with an encoder");
  }
  if (options.cache == nullptr) {
    own_cache_ = std::make_unique<KVCache>(
        model.cache_options(model.info().quantization.empty() ? DType::float32 : DType::float16));
    place_.cache = own_cache_.get();
    place_.sequence = own_cache_->new_sequence();
  }
  model.state_->check_sequence(check, window_ ? Integers() : ids, place_);
  if (!window_) return;
  for (const int64_t id : ids) check.in_range("a token id", id, 0, model.info().vocabulary - 1);
  eviction_ = {.rotary = architecture.first().attention.rotary, .executor = options.executor};
  if (!eviction_.rotary) check.refuse("window is given, expected none without rotary positions");
  if (!model.state_->network->rotates_alike()) {
    check.refuse("window is given, expected none where layers differ in their rotary positions");
  }
  int64_t longest = architecture.max_length;
  for (const int64_t own : place_.cache->options().windows)
    longest = own == 0 ? longest : std::min(longest, own);
  check.in_range("window", *window_, 2 * eviction_.first, longest);
  // Each eviction moves the whole window, and rounds its keys once more.
  eviction_.recent = *window_ - eviction_.first - *window_ / 8;
}

const GenerationSettings& Stream::settings() const {
  return model_.state_->generation;
}

void Stream::read_source(Integers ids) {
  Pass pass(place_.executor);
  KVCache sources(model_.cache_options(place_.cache->options().dtype));
  model_.state_->read_source(pass, ids, sources);
  sources_ = std::move(sources);
}

std::optional<int64_t> Stream::room() const {
  return window_ ? std::nullopt : std::optional(model_.info().max_length - length());
}

int64_t Stream::feed(Integers ids, int64_t rows, float* logits) {
  if (window_ && length() >= *window_) place_.cache->evict(place_.sequence, eviction_);
  // Even parts of some seconds at most, with enough rows to make reading the weights cheap.
  const int64_t most =
      std::clamp<int64_t>((int64_t{1} << 38) / model_.info().weight_bytes, 192, 1024);
  int64_t count = ceil_div(std::ssize(ids), ceil_div(std::ssize(ids), most));
  if (window_) count = std::min(count, *window_ - length());
  const int64_t wanted = std::max<int64_t>(count - (std::ssize(ids) - rows), 0);
  const int64_t offsets[] = {0, count};
  const int64_t wanted_offsets[] = {0, wanted};
  const int64_t source = 0;
  model_.state_->check_sequence(Checker("generate"), ids.first(count), place_);
  Pass pass(place_.executor);
  Batch batch(pass, offsets, {place_.cache, {&place_.sequence, 1}});
  batch.tolerance = place_.tolerance;
  batch.report = place_.report;
  if (sources_) batch.sources = {&*sources_, {&source, 1}};
  const int64_t vocabulary = model_.info().vocabulary;
  model_.state_->continue_sequences(pass, ids.first(count), batch, wanted_offsets,
                                    {logits, wanted, vocabulary, vocabulary});
  return count;
}

}  // namespace regard::model
