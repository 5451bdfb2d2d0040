#include "regard/model.h"

#include <set>

#include "attention/call.h"
#include "layers/view_rows.h"
#include "model/files/model_files.h"
#include "model/fingerprint.h"
#include "model/model_state.h"

namespace regard {
namespace model {
namespace {

constexpr const char* fingerprint_key = "regard.model";

/// Texts are packed up to this many tokens, so that a layer's rows stay in the caches.
constexpr int64_t tokens_at_once = 1024;

/// Null for a matrix that stays as it is.
const Format* quantised_format(Quantize how, const std::string& name) {
  // These tables are small, and are never multiplied.
  if (name == "embedding.positions" || name == "token_types") return nullptr;
  // The output layer is the most sensitive, and the embedding is often the same matrix.
  if (!name.starts_with("blocks.")) return &formats::output_int8;
  return how == Quantize::int4 ? &formats::rotated_int4 : &formats::rotated_int8;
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
      const Format* format = quantised_format(options.quantize, name);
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
          .generates = architecture.head == Head::linear,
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
          .quantization = quantization_of(*weights)};
  const std::uint32_t checksum = files->read(*weights, executor_or_default(options.executor));
  fingerprint = fingerprint_of(architecture, checksum, rounded_to, info.quantization);
  for (const layers::Weights& each : weights->all()) info.weight_bytes += each.bytes();
}

void Model::State::check_sequence(const Checker& check, layers::Integers ids,
                                  const LogitsOptions& options) const {
  const model::Architecture& architecture = network->architecture();
  if (architecture.head == model::Head::none) {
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
  return {.layers = info().layers,
          .kv_heads = info().kv_heads,
          .head_dim = info().head_dim,
          .dtype = dtype,
          .metadata = {{model::fingerprint_key, state_->fingerprint}}};
}

void Model::logits(std::span<const int64_t> ids, const View& out,
                   const LogitsOptions& options) const {
  using namespace layers;
  const Checker check("Model.logits");
  state_->check_sequence(check, ids, options);
  const int64_t rows = out.rank() == 2 ? out.shape()[0] : std::ssize(ids);
  check_result(check, "out", out, {std::min(rows, std::ssize(ids)), info().vocabulary});

  Pass pass(options.executor);
  const int64_t offsets[] = {0, std::ssize(ids)};
  const Continued continued{options.cache, {&options.sequence, options.cache != nullptr ? 1U : 0U}};
  Batch batch(pass, offsets, continued);
  batch.tolerance = options.tolerance;
  batch.report = options.report;
  Rollback rollback(pass, continued, 0, info().layers);
  const ResultRows result(pass, out);
  state_->network->logits(pass, state_->network->states(pass, ids, batch, rows), result.matrix());
  result.finish(pass);
  rollback.keep();
}

void Model::embed(std::span<const int64_t> ids, std::span<const int64_t> offsets, const View& out,
                  const EmbedOptions& options) const {
  using namespace layers;
  const Checker check("Model.embed");
  state_->network->check(check, ids, offsets);
  if (const auto empty = std::ranges::adjacent_find(offsets); empty != offsets.end()) {
    check.refuse("text ", empty - offsets.begin(), " has no tokens, expected at least one");
  }
  const int64_t texts = std::ssize(offsets) - 1;
  if (state_->embedding.refusal) std::rethrow_exception(state_->embedding.refusal);
  const bool whole = out.rank() == 2 && out.shape()[1] == info().width;
  const int64_t columns = whole ? info().width : info().embedding_width;
  check_result(check, "out", out, {texts, columns});

  Pass pass(options.executor);
  const ResultRows result(pass, out);
  std::vector<int64_t> own;
  for (int64_t first = 0, end = 0; first < texts; first = end) {
    const auto scope = pass.scope();
    own = {0};
    do {
      own.push_back(offsets[++end] - offsets[first]);
    } while (end < texts && offsets[end + 1] - offsets[first] <= model::tokens_at_once);
    Batch batch(pass, own);
    const Matrix states =
        state_->network->states(pass, ids.subspan(offsets[first], own.back()), batch, own.back());
    const Matrix pooled = pass.temporary(end - first, states.columns);
    run_tasks(pass.executor(), workers_for_elements(pass.executor(), states.size()), end - first,
              [&](int64_t text, int /*worker*/) {
                state_->embedding.pooling.pool(states.part(own[text], own[text + 1] - own[text]),
                                               pooled.row(text));
                std::copy_n(pooled.row(text), columns, result.matrix().row(first + text));
              });
  }
  result.finish(pass);
}

}  // namespace regard
