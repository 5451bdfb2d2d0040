#include "regard/model.h"

#include <set>

#include "attention/call.h"
#include "layers/view_rows.h"
#include "model/files/model_files.h"
#include "model/fingerprint.h"
#include "model/long_prompts.h"
#include "model/model_state.h"

namespace regard {
namespace model {
namespace {

constexpr const char* fingerprint_key = "regard.model";

/// Texts are packed up to this many tokens, so that a layer's rows stay in the caches.
constexpr int64_t tokens_at_once = 1024;

/// Null for a matrix that stays as it is.
const Format* quantised_format(Quantize how, const HeadSpec& head, const std::string& name) {
  if (name.find("blocks.") != std::string::npos)
    return how == Quantize::int4 ? &formats::rotated_int4 : &formats::rotated_int8;
  // The output layer is the most sensitive, and the embedding is often the same matrix. The other
  // tables and a classifier's head are small.
  const bool is_large =
      name == "embedding.weight" || (name.starts_with("head.") && head.predicts_tokens());
  return is_large ? &formats::output_int8 : nullptr;
}

/// Refuses texts without a token after their first `skipped`.
void check_texts(const Checker& check, const Network& network, Integers ids, Integers offsets,
                 int64_t skipped = 0) {
  network.check(check, ids, offsets);
  const auto is_short = [&](int64_t first, int64_t end) { return end - first <= skipped; };
  if (const auto empty = std::ranges::adjacent_find(offsets, is_short); empty != offsets.end()) {
    check.refuse("text ", empty - offsets.begin(), " has no tokens",
                 skipped > 0 ? " after its prompt" : "", ", expected at least one");
  }
}

/// Calls `run(pass, first token, batch, its rows of out)` for a few texts at a time.
template <class Run>
void for_each_pack(Executor* executor, Integers offsets, const View& out, const Run& run) {
  Pass pass(executor);
  const layers::ResultRows result(pass, out);
  const int64_t texts = std::ssize(offsets) - 1;
  std::vector<int64_t> own;
  for (int64_t first = 0, end = 0; first < texts; first = end) {
    const auto scope = pass.scope();
    own.assign(1, 0);
    do {
      own.push_back(offsets[++end] - offsets[first]);
    } while (end < texts && offsets[end + 1] - offsets[first] <= tokens_at_once);
    Batch batch(pass, own);
    run(pass, offsets[first], batch, result.matrix().part(first, end - first));
  }
  result.finish(pass);
}

/// The names of the quantised formats in a set.
std::string quantization_of(const layers::WeightSet& set) {
  std::set<std::string_view> names;
  for (const layers::Weights& each : set.all()) {
    if (each.format().is_quantised()) names.insert(each.format().name);
  }
  std::string text;
  for (const std::string_view name : names) text.append(text.empty() ? "" : ", ").append(name);
  return text;
}

}  // namespace
}  // namespace model

Model::State::State(const Checker& check, const std::filesystem::path& path,
                    const LoadOptions& options) {
  using namespace model;
  const std::unique_ptr<ModelFiles> files =
      std::filesystem::is_regular_file(path) ? open_gguf(check, path) : open_folder(check, path);
  const Architecture& architecture = files->architecture;
  generation = files->generation;
  embedding = files->embedding;
  Warnings warnings = architecture.warnings;

  DType rounded_to = DType::float32;
  bool came_quantised = false;
  weights.emplace([&](const std::string& name, const Dims& shape) -> const Format& {
    const Format& stored = files->expect(name, shape);
    came_quantised |= stored.is_quantised();
    if (stored.is_quantised() || shape.size() != 2) return stored;
    if (options.quantize != Quantize::none) {
      const Format* format = quantised_format(options.quantize, architecture.head, name);
      return format == nullptr ? stored : *format;
    }
    if (!options.dtype || format_of(*options.dtype) == stored) return stored;
    rounded_to = *options.dtype;
    return format_of(rounded_to);
  });
  network.emplace(architecture, *weights);
  if (came_quantised && (options.dtype || options.quantize != Quantize::none)) {
    warnings.push_back(std::string(options.dtype ? "dtype" : "quantize") +
                       " does not change the matrices that the GGUF file has quantised");
  }
  const MultiHeadAttentionOptions& attention = architecture.first().attention;
  info = {.family = architecture.family,
          .generates = architecture.head.task == HeadSpec::Task::next_token,
          .vocabulary = architecture.embedding.vocabulary,
          .width = attention.width,
          .layers = architecture.layers(),
          .heads = attention.heads,
          .kv_heads = *attention.kv_heads,
          .head_dim = *attention.head_dim,
          .max_length = architecture.max_length,
          .stop_tokens = generation.stop_tokens,
          .embedding_width = embedding.columns,
          .warnings = warnings,
          .quantization = quantization_of(*weights),
          .whole_embedding_width = embedding.width,
          .has_encoder = architecture.encoder.has_value()};
  if (architecture.head.task == HeadSpec::Task::classes) info.labels = architecture.head.labels;
  const std::uint32_t checksum = files->read(*weights, executor_or_default(options.executor));
  network->finish_loading();
  fingerprint = fingerprint_of(architecture, checksum, rounded_to, info.quantization);
  exact_tokens = exact_tokens_of(architecture, info);
  for (const layers::Weights& each : weights->all()) info.weight_bytes += each.bytes();
}

void Model::State::check_sequence(const Checker& check, layers::Integers ids,
                                  const LogitsOptions& options) const {
  const model::Architecture& architecture = network->architecture();
  if (!architecture.head.predicts_tokens()) {
    check.refuse("the model is a ", architecture.name,
                 " that has no language model's head, expected one with it");
  }
  check_tolerance(check, options.tolerance);
  if (options.cache != nullptr) {
    if (!info.generates) check.refuse("a cache is given, expected none for a ", architecture.name);
    const auto& metadata = options.cache->options().metadata;
    const auto maker = metadata.find(model::fingerprint_key);
    if (maker != metadata.end() && maker->second != fingerprint) {
      check.refuse("the cache was made by another model, ", printable(maker->second),
                   ", expected this one, ", printable(fingerprint));
    }
  }
  const int64_t offsets[] = {0, std::ssize(ids)};
  network->check(check, ids, offsets, {options.cache, {&options.sequence, 1}});
}

Model::Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Model Model::load(const std::filesystem::path& path, const LoadOptions& options) {
  const Checker check("Model.load");
  if (options.dtype) layers::check_weight_type(check, *options.dtype);
  check.in_range("quantize", static_cast<int>(options.quantize), 0,
                 static_cast<int>(Quantize::int4));
  if (options.dtype && options.quantize != Quantize::none) {
    check.refuse("dtype and quantize are both given, expected at most one");
  }
  return Model(std::make_shared<const State>(check, path, options));
}

const ModelInfo& Model::info() const {
  return state_->info;
}

KVCacheOptions Model::cache_options(DType dtype) const {
  std::vector<int64_t> windows;
  for (const model::BlockSpec& block : state_->network->architecture().stack.blocks) {
    const int64_t keys = block.attention.window.left.value_or(max_length) + 1;
    windows.push_back(keys < info().max_length ? keys : 0);
  }
  if (std::ranges::max(windows) == 0) windows.clear();
  return {.layers = info().layers,
          .kv_heads = info().kv_heads,
          .head_dim = info().head_dim,
          .dtype = dtype,
          .metadata = {{model::fingerprint_key, state_->fingerprint}},
          .windows = windows};
}

void Model::State::continue_sequences(layers::Pass& pass, layers::Integers ids,
                                      layers::Batch& batch, layers::Integers wanted,
                                      const layers::Matrix& logits) const {
  layers::Rollback rollback(pass, batch.continued, 0, info.layers);
  network->logits(pass, network->states(pass, ids, batch, {wanted}), logits);
  rollback.keep();
}

int64_t Model::State::read_source(layers::Pass& pass, layers::Integers ids,
                                  KVCache& sources) const {
  const int64_t offsets[] = {0, std::ssize(ids)};
  const int64_t sequence = sources.new_sequence();
  const auto scope = pass.scope();
  layers::Batch batch(pass, offsets);
  batch.sources = {&sources, {&sequence, 1}};
  try {
    network->read_sources(pass, ids, batch);
  } catch (...) {
    sources.release(sequence);
    throw;
  }
  return sequence;
}

void Model::logits(std::span<const int64_t> ids, const View& out,
                   const LogitsOptions& options) const {
  using namespace layers;
  const Checker check("Model.logits");
  state_->check_sequence(check, ids, options);
  if (options.source.empty() == info().has_encoder) {
    check.refuse(info().has_encoder
                     ? "source is missing, expected what the encoder is to read"
                     : "source is given, expected none for a model without an encoder");
  }
  if (info().has_encoder && options.cache != nullptr)
    check.refuse("a cache is given, expected none for a model with an encoder");
  const int64_t source_offsets[] = {0, std::ssize(options.source)};
  state_->network->check(check, options.source, source_offsets);
  const int64_t rows = out.rank() == 2 ? out.shape()[0] : std::ssize(ids);
  check_result(check, "out", out, {std::min<int64_t>(rows, std::ssize(ids)), info().vocabulary});

  Pass pass(options.executor);
  const int64_t offsets[] = {0, std::ssize(ids)};
  const int64_t wanted[] = {0, rows};
  Batch batch(pass, offsets,
              {options.cache, {&options.sequence, options.cache != nullptr ? 1U : 0U}});
  batch.tolerance = options.tolerance;
  batch.report = options.report;
  const TokenRange in_int8{state_->exact_tokens, std::ssize(ids)};
  if (options.cache == nullptr) batch.in_int8 = {&in_int8, 1};
  std::optional<KVCache> sources;
  const int64_t source = info().has_encoder ? state_->read_source(pass, options.source,
                                                                  sources.emplace(cache_options()))
                                            : 0;
  if (sources) batch.sources = {&*sources, {&source, 1}};
  const ResultRows result(pass, out);
  state_->continue_sequences(pass, ids, batch, wanted, result.matrix());
  result.finish(pass);
}

void Model::embed(std::span<const int64_t> ids, std::span<const int64_t> offsets, const View& out,
                  const EmbedOptions& options) const {
  using namespace layers;
  const Checker check("Model.embed");
  const model::EmbeddingSettings& settings = state_->embedding;
  check.in_range("prompt_tokens", options.prompt_tokens, 0, max_length);
  model::check_texts(check, *state_->network, ids, offsets,
                     settings.includes_prompt ? 0 : options.prompt_tokens);
  if (settings.refusal) std::rethrow_exception(settings.refusal);
  const bool whole = out.rank() == 2 && out.shape()[1] == settings.width;
  check_result(check, "out", out,
               {std::ssize(offsets) - 1, whole ? settings.width : settings.columns});
  model::for_each_pack(options.executor, offsets, out,
                       [&](Pass& pass, int64_t first, Batch& batch, const Matrix& rows) {
                         const Matrix states = state_->network->text_states(
                             pass, ids.subspan(first, batch.tokens()), batch);
                         const Matrix all =
                             settings.embed(pass, states, batch.offsets, options.prompt_tokens);
                         for (int64_t text = 0; text < rows.rows; ++text)
                           std::copy_n(all.row(text), rows.columns, rows.row(text));
                       });
}

void Model::classify(std::span<const int64_t> ids, std::span<const int64_t> offsets,
                     const View& out, const ClassifyOptions& options) const {
  using namespace layers;
  const Checker check("Model.classify");
  const model::Architecture& architecture = state_->network->architecture();
  if (info().labels.empty())
    check.refuse("the model is a ", architecture.name,
                 " that has no classifier's head, expected one with it");
  model::check_texts(check, *state_->network, ids, offsets);
  const Integers types = architecture.token_types == 0 ? Integers() : options.token_types;
  if (!types.empty() && types.size() != ids.size())
    check.refuse("token_types has ", types.size(), " entries, expected one for each of the ",
                 ids.size(), " tokens");
  for (const int64_t type : types)
    check.in_range("a token type", type, 0, architecture.token_types - 1);
  check_result(check, "out", out, {std::ssize(offsets) - 1, std::ssize(info().labels)});
  model::for_each_pack(options.executor, offsets, out,
                       [&](Pass& pass, int64_t first, Batch& batch, const Matrix& rows) {
                         if (!types.empty())
                           batch.token_types = types.subspan(first, batch.tokens());
                         state_->network->classify(pass, ids.subspan(first, batch.tokens()), batch,
                                                   rows);
                       });
}

}  // namespace regard
