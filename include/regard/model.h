// Pretrained transformers, on token ids. Link regard::model. docs/models.md describes them.
// Set all options by name: later releases may add fields between them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "regard/kv_cache.h"

namespace regard {

struct ModelInfo {
  /// The configuration's `model_type`.
  std::string family;
  /// Whether it predicts the next token, and so can generate.
  bool generates = false;
  std::int64_t vocabulary = 0;
  std::int64_t width = 0;
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  /// The most tokens in a sequence.
  std::int64_t max_length = 0;
  /// The memory that the weights take.
  std::int64_t weight_bytes = 0;
  /// The tokens that end a generation.
  std::vector<std::int64_t> stop_tokens;
  /// The columns of an embedding, after the folder's `truncate_dim`.
  std::int64_t embedding_width = 0;
  /// They name the settings in its files that are unknown, and so ignored. Show them to the user.
  std::vector<std::string> warnings{};
  /// The formats of its quantised matrices, such as "int8" or "Q4_K, Q6_K". Empty if it has none.
  std::string quantization{};
  /// The columns of an embedding before it is cut.
  std::int64_t whole_embedding_width = 0;
  /// What a classifier's logits stand for. Other models have none.
  std::vector<std::string> labels{};
  /// Whether an encoder reads a source for it, as in T5. The sizes above are then the decoder's.
  bool has_encoder = false;
};

/// How to quantise matrices as they load. Activations then become 8-bit integers too.
enum class Quantize : std::uint8_t { none, int8, int4 };

struct LoadOptions {
  /// The type to keep the matrices in. By default each keeps the one that its file has.
  std::optional<DType> dtype{};
  /// Null stands for `default_executor()`, here and below.
  Executor* executor = nullptr;
  /// It cannot be given with `dtype`. Neither changes a matrix that a GGUF file has quantised.
  Quantize quantize = Quantize::none;
};

struct LogitsOptions {
  /// The ids continue this sequence of the cache, and are added to it.
  KVCache* cache = nullptr;
  std::int64_t sequence = 0;
  /// As in AttentionOptions.
  double tolerance = 0;
  SkipReport* report = nullptr;
  Executor* executor = nullptr;
  /// For a model with an encoder: what that reads. It takes no cache.
  std::span<const std::int64_t> source{};
};

struct EmbedOptions {
  Executor* executor = nullptr;
  /// So many tokens of each text are its prompt, which some models leave out of the pooling.
  std::int64_t prompt_tokens = 0;
};

struct ClassifyOptions {
  /// For a model that has them, one for each token: which text of a pair it is in.
  std::span<const std::int64_t> token_types{};
  Executor* executor = nullptr;
};

namespace model {
class Decoder;
struct Probe;
}  // namespace model

/// Copies share their weights, and any number of threads may use one. The arithmetic is float32,
/// except with quantised matrices. A call that throws leaves a cache as it was.
class REGARD_API Model {
 public:
  /// Reads a Hugging Face folder or a GGUF file. Throws std::invalid_argument for what it cannot
  /// run, and std::filesystem::filesystem_error for what the operating system refuses.
  static Model load(const std::filesystem::path& path, const LoadOptions& options = {});

  const ModelInfo& info() const;

  /// Options for a cache that suits the model. Their metadata names it, and other models refuse
  /// such a cache, also after it has been saved and loaded.
  KVCacheOptions cache_options(DType dtype = DType::float32) const;

  /// One sequence -> out (n, vocabulary): the logits of its last n tokens, of any floating type.
  void logits(std::span<const std::int64_t> ids, const View& out,
              const LogitsOptions& options = {}) const;

  /// B packed texts, with B + 1 offsets -> out (B, embedding_width), pooled and normalised as the
  /// folder says. An `out` of (B, whole_embedding_width) gets the columns that would be cut, too.
  void embed(std::span<const std::int64_t> ids, std::span<const std::int64_t> offsets,
             const View& out, const EmbedOptions& options = {}) const;

  /// B packed texts or pairs -> out (B, labels): a classifier's or a reranker's logits.
  void classify(std::span<const std::int64_t> ids, std::span<const std::int64_t> offsets,
                const View& out, const ClassifyOptions& options = {}) const;

 private:
  friend class model::Decoder;
  friend struct model::Probe;
  struct REGARD_PRIVATE State;
  explicit Model(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

struct GenerationOptions {
  /// By default it goes on to a stop token, or to the model's `max_length`.
  std::optional<std::int64_t> max_tokens{};
  /// 0 takes the likeliest token each time.
  double temperature = 0;
  /// Keeps the k likeliest tokens, and then the fewest of those whose share is at least p.
  std::optional<std::int64_t> top_k{};
  double top_p = 1;
  /// Without one, each generation samples differently.
  std::optional<std::uint64_t> seed{};
  /// The default is the model's.
  std::optional<std::vector<std::int64_t>> stop_tokens{};

  /// The prompt continues this sequence of the cache, which must outlive the generation. Without a
  /// cache it has one of its own: in float32, or in float16 if the model is quantised.
  KVCache* cache = nullptr;
  std::int64_t sequence = 0;
  /// For a model with rotary positions: the most tokens that the cache holds. When it is full, it
  /// evicts the `window` / 8 tokens that follow its first 4. Any length then fits.
  std::optional<std::int64_t> window{};
  /// As in AttentionOptions.
  double tolerance = 0;
  SkipReport* report = nullptr;
  Executor* executor = nullptr;
  /// The tokens that `sequence` holds already, which the model's repetition penalty counts.
  std::vector<std::int64_t> earlier_tokens{};
};

/// Continues a prompt, a token at a time: `while (const auto token = generation.next())`. For a
/// model with an encoder, the prompt is the source. It is one request, run as `Engine` runs many.
class REGARD_API Generation {
 public:
  /// Checks its arguments, and does no work yet.
  Generation(const Model& model, std::span<const std::int64_t> prompt,
             const GenerationOptions& options = {});
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation();

  /// Reads one more part of the prompt, and returns how many of its tokens are left. Call it to
  /// show progress, or to save the cache when it holds just the prompt.
  std::int64_t read_prompt();

  /// Reads what is left of the prompt, and gives the next token. At the end it gives nothing: a
  /// stop token is not given. The cache then holds every token given, except perhaps the last.
  std::optional<std::int64_t> next();

 private:
  struct REGARD_PRIVATE State;
  std::unique_ptr<State> state_;
};

}  // namespace regard
