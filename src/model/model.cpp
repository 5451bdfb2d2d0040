#include "regard/model.h"

#include "attention/call.h"
#include "layers/view_rows.h"
#include "model/files/weight_files.h"
#include "model/fingerprint.h"
#include "model/model_state.h"

namespace regard {
namespace model {
namespace {

constexpr const char* fingerprint_key = "regard.model";

/// Texts are packed up to this many tokens, so that a layer's rows stay in the caches.
constexpr int64_t tokens_at_once = 1024;

/// A file may hold a tied matrix under either of its names.
void name_embedding_as_head(Architecture& architecture) {
  std::vector<Naming>& names = architecture.names;
  const auto head = std::ranges::find(names, "head.output.", &Naming::ours);
  if (head != names.end())
    names.insert(names.begin(), Naming{"embedding.weight", std::string(head->theirs) + "weight"});
}

}  // namespace
}  // namespace model

Model::State::State(const Checker& check, const std::filesystem::path& folder,
                    const LoadOptions& options) {
  using namespace model;
  refuse_adapter(check, folder);
  const Settings config = Settings::read(check, folder / "config.json");
  Architecture architecture = read_architecture(config);
  const bool generates = architecture.head == Head::linear;
  Warnings warnings = architecture.warnings;
  generation.emplace(check, folder, config, warnings);
  embedding.emplace(check, folder, architecture.embedding.width,
                    architecture.name.ends_with("ForCausalLM"), warnings);
  const WeightFiles files(check, folder, architecture);
  if (architecture.head == Head::masked && !files.has("head.dense.weight"))
    architecture.head = Head::none;
  if (architecture.tied && !files.has("embedding.weight"))
    name_embedding_as_head(architecture);
  else if (files.has("head.output.weight"))
    architecture.tied = false;

  DType rounded_to = DType::float32;
  weights.emplace([&](const std::string& name, const Dims& shape) {
    const DType stored = files.expect(name, shape);
    const DType kept = options.dtype.value_or(stored);
    if (shape.size() == 2 && kept != stored) rounded_to = kept;
    return kept;
  });
  network.emplace(architecture, *weights);
  const MultiHeadAttentionOptions& attention = architecture.first().attention;
  info = {.family = architecture.family,
          .generates = generates,
          .vocabulary = architecture.embedding.vocabulary,
          .width = attention.width,
          .layers = architecture.layers(),
          .heads = attention.heads,
          .kv_heads = *attention.kv_heads,
          .head_dim = *attention.head_dim,
          .max_length = architecture.max_length,
          .stop_tokens = generation->stop_tokens,
          .embedding_width = embedding->columns,
          .warnings = warnings};
  const std::uint32_t checksum = files.read(*weights, executor_or_default(options.executor));
  fingerprint = fingerprint_of(architecture, checksum, rounded_to);
  for (const layers::Weights& each : weights->all()) info.weight_bytes += each.bytes();
}

void Model::State::check_sequence(const Checker& check, layers::Integers ids,
                                  const LogitsOptions& options) const {
  const model::Architecture& architecture = network->architecture();
  if (architecture.head == model::Head::none) {
    check.refuse("the model is a ", architecture.name,
                 " whose folder has no language model's head, expected one with it");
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

Model Model::load(const std::filesystem::path& folder, const LoadOptions& options) {
  const Checker check("Model.load");
  if (options.dtype) layers::check_weight_type(check, *options.dtype);
  return Model(std::make_shared<const State>(check, folder, options));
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
  if (state_->embedding->refusal) std::rethrow_exception(state_->embedding->refusal);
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
                state_->embedding->pooling.pool(states.part(own[text], own[text + 1] - own[text]),
                                                pooled.row(text));
                std::copy_n(pooled.row(text), columns, result.matrix().row(first + text));
              });
  }
  result.finish(pass);
}

}  // namespace regard
