#include "regard/model.h"

#include "c/boundary.h"

using regard::c::GivenExecutor;
using regard::c::guarded;
using regard::c::pointed_to;
using regard::c::Reader;

namespace {

using Ids = std::vector<int64_t>;

std::vector<const char*> c_strings(const std::vector<std::string>& texts) {
  std::vector<const char*> pointers(texts.size());
  std::ranges::transform(texts, pointers.begin(),
                         [](const std::string& text) { return text.c_str(); });
  return pointers;
}

/// A `regard_input`, of which a function takes the ids, the executor and the fields that it names.
class Input {
 public:
  Input(const Reader& read, const regard_input* pointer,
        std::initializer_list<std::string_view> taken)
      : given(read.whole("input", &read.required("input", pointer))),
        executor(read, given.executor),
        ids(read.integers("ids", given.ids, given.id_count)),
        whole_{0, std::ssize(ids)},
        offsets_(read.integers("offsets", given.offsets, given.offset_count)) {
    const std::pair<std::string_view, bool> fields[] = {
        {"offsets", given.offset_count != 0},
        {"token_types", given.token_types != nullptr},
        {"prompt_tokens", given.prompt_tokens != 0},
        {"cache", given.cache != nullptr},
        {"source", given.source_count != 0}};
    if (given.sequence != 0 && given.cache == nullptr)
      read.refuse("sequence is given, expected a cache with it");
    for (const auto& [name, is_set] : fields) {
      if (is_set && std::ranges::find(taken, name) == taken.end())
        read.refuse(name, " is given, expected none");
    }
  }

  /// Without any, the ids are one text.
  std::span<const int64_t> offsets() const { return given.offsets == nullptr ? whole_ : offsets_; }
  regard::KVCache* cache() const { return given.cache == nullptr ? nullptr : &given.cache->cache; }

  regard_input given;
  GivenExecutor executor;
  std::span<const int64_t> ids;

 private:
  int64_t whole_[2];
  std::span<const int64_t> offsets_;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
struct regard_model {
  regard::Model model;
  std::vector<const char*> labels = c_strings(model.info().labels);
  std::vector<const char*> warnings = c_strings(model.info().warnings);
};

struct regard_generation {
  GivenExecutor executor;
  std::optional<regard::Generation> generation{};
};
// NOLINTEND(readability-identifier-naming)

regard_status regard_model_load(const char* path, const regard_load_options* options,
                                regard_model** model) {
  return guarded(__func__, [&](const Reader& read) {
    regard_model*& result = read.required("model", model);
    const regard_load_options given = read.whole("options", options);
    read.in_range("quantize", given.quantize, REGARD_QUANTIZE_NONE, REGARD_QUANTIZE_INT4);
    GivenExecutor executor(read, given.executor);
    regard::LoadOptions own{.executor = executor.get(),
                            .quantize = static_cast<regard::Quantize>(given.quantize)};
    if (given.dtype != nullptr) own.dtype = read.dtype("the model", *given.dtype);
    result = new regard_model{regard::Model::load(read.path(path), own)};
  });
}

void regard_model_destroy(regard_model* model) {
  delete model;
}

regard_status regard_model_describe(const regard_model* model, regard_model_info* info) {
  return guarded(__func__, [&](const Reader& read) {
    const regard::ModelInfo& own = read.required("model", model).model.info();
    const std::size_t size = read.required("info", info).size;
    read.check_size("info", size, sizeof *info);
    std::memset(info, 0, size);
    *info = {.size = size,
             .family = own.family.c_str(),
             .generates = own.generates ? 1 : 0,
             .has_encoder = own.has_encoder ? 1 : 0,
             .vocabulary = own.vocabulary,
             .max_length = own.max_length,
             .embedding_width = own.embedding_width,
             .label_count = model->labels.size(),
             .labels = model->labels.data(),
             .warning_count = model->warnings.size(),
             .warnings = model->warnings.data()};
  });
}

regard_status regard_model_new_cache(const regard_model* model, const regard_cache_options* options,
                                     regard_cache** cache) {
  return guarded(__func__, [&](const Reader& read) {
    regard_cache*& result = read.required("cache", cache);
    const regard_cache_options given = read.whole("options", options);
    if ((given.layers | given.kv_heads | given.head_dim | given.value_dim) != 0 ||
        given.windows != nullptr)
      read.refuse("options sets sizes or windows, expected none: they are the model's");
    result = regard::c::new_cache(read, given, read.required("model", model).model.cache_options());
  });
}

regard_status regard_model_logits(const regard_model* model, const regard_input* input,
                                  const regard_view* out) {
  return guarded(__func__, [&](const Reader& read) {
    Input own(read, input, {"cache", "source"});
    read.required("model", model)
        .model.logits(
            own.ids, read.view("out", out),
            {.cache = own.cache(),
             .sequence = own.given.sequence,
             .executor = own.executor.get(),
             .source = read.integers("source", own.given.source, own.given.source_count)});
  });
}

regard_status regard_model_embed(const regard_model* model, const regard_input* input,
                                 const regard_view* out) {
  return guarded(__func__, [&](const Reader& read) {
    Input own(read, input, {"offsets", "prompt_tokens"});
    read.required("model", model)
        .model.embed(own.ids, own.offsets(), read.view("out", out),
                     {.executor = own.executor.get(), .prompt_tokens = own.given.prompt_tokens});
  });
}

regard_status regard_model_classify(const regard_model* model, const regard_input* input,
                                    const regard_view* out) {
  return guarded(__func__, [&](const Reader& read) {
    Input own(read, input, {"offsets", "token_types"});
    const int64_t* types = own.given.token_types;
    read.required("model", model)
        .model.classify(own.ids, own.offsets(), read.view("out", out),
                        {.token_types = {types, types == nullptr ? 0 : own.ids.size()},
                         .executor = own.executor.get()});
  });
}

regard_status regard_generation_create(const regard_model* model, const regard_input* prompt,
                                       const regard_generation_options* options,
                                       regard_generation** generation) {
  return guarded(__func__, [&](const Reader& read) {
    regard_generation*& result = read.required("generation", generation);
    const Input input(read, prompt, {"cache"});
    const regard_generation_options given = read.whole("options", options);
    const auto stops = read.integers("stop_tokens", given.stop_tokens, given.stop_token_count);
    const auto earlier =
        read.integers("earlier_tokens", given.earlier_tokens, given.earlier_token_count);
    std::unique_ptr<regard_generation> made(new regard_generation{input.executor});
    made->generation.emplace(
        read.required("model", model).model, input.ids,
        regard::GenerationOptions{
            .max_tokens = pointed_to(given.max_tokens),
            .temperature = given.temperature,
            .top_k = regard::c::unless_zero(given.top_k),
            .top_p = given.top_p == 0 ? 1 : given.top_p,
            .seed = pointed_to(given.seed),
            .stop_tokens = given.stop_tokens == nullptr
                               ? std::nullopt
                               : std::optional(Ids(stops.begin(), stops.end())),
            .cache = input.cache(),
            .sequence = input.given.sequence,
            .executor = made->executor.get(),
            .earlier_tokens = Ids(earlier.begin(), earlier.end())});
    result = made.release();
  });
}

regard_status regard_generation_next(regard_generation* generation, int64_t* token) {
  return guarded(__func__, [&](const Reader& read) {
    int64_t& result = read.required("token", token);
    result = read.required("generation", generation).generation->next().value_or(-1);
  });
}

void regard_generation_destroy(regard_generation* generation) {
  delete generation;
}
