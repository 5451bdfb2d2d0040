// The metadata is put as the config.json that it came from, which the model's family then reads.
#include "model/files/gguf_settings.h"

#include <cmath>

#include "base/files/json.h"
#include "base/files/safetensors.h"
#include "base/limits.h"
#include "model/families/family.h"

namespace regard::model {
namespace {

constexpr KnownKeys gguf_keys{
    .name = "gguf",
    .honoured =
        "general.architecture general.type general.sampling.penalty_repeat *.context_length "
        "*.embedding_length *.embedding_length_out *.block_count *.feed_forward_length "
        "*.pooling_type *.attention.head_count *.attention.head_count_kv *.attention.key_length "
        "*.attention.value_length *.attention.layer_norm_epsilon *.attention.causal "
        "*.attention.layer_norm_rms_epsilon *.attention.sliding_window *.rope.dimension_count "
        "*.rope.freq_base *.rope.scaling.type *.rope.scaling.factor *.rope.scale_linear "
        "*.rope.freq_base_swa *.attention.sliding_window_pattern "
        "*.rope.scaling.original_context_length "
        "*.rope.scaling.yarn_beta_fast *.rope.scaling.yarn_beta_slow",
    // The embedding's shape gives the vocabulary, and the others belong to what is refused.
    .harmless =
        "*.vocab_size *.rope.scaling.finetuned "
        "*.expert_used_count *.classifier.output_labels *.tensor_data_layout",
    .refused =
        "*.expert_count=0 *.attention.max_alibi_bias=0 *.attention.clamp_kqv=0 *.attention.scale=0 "
        "*.rope.scaling.attn_factor=1 *.rope.scaling.alpha=0 *.logit_scale=1 *.residual_scale=1 "
        "*.embedding_scale=1 *.attn_logit_softcapping=0 *.final_logit_softcapping=0 "
        "*.hidden_activation *.use_parallel_residual=false *.nextn_predict_layers=0 "
        "*.hadamard.version *.rope.scaling.yarn_log_multiplier=0 *.rope.scaling.yarn_attn_factor=1 "
        "*.rope.scaling.yarn_ext_factor=1"};

/// Without the keys that describe the file, its making and its tokenizer.
Settings model_metadata(const Checker& check, const GgufFile& file) {
  Json all = Json::object();
  for (const std::string& key : file.keys()) {
    const std::string group = key.substr(0, key.find('.'));
    const bool describes =
        group == "general" || group == "tokenizer" || group == "split" || group == "quantize";
    if (describes && gguf_keys.honoured.find(key + " ") == std::string_view::npos) continue;
    if (file.is_array(key)) {
      all[key] = Json::array({0});
      continue;
    }
    std::visit(
        [&]<class T>(const T& value) {
          all[key] = value;
          // JSON would make a NaN null, which counts as absent.
          if constexpr (std::is_same_v<T, double>) {
            if (!std::isfinite(value)) all[key] = std::to_string(value);
          }
        },
        file.values(key)[0]);
  }
  return {check, quoted_path(file.file().path()),
          all.dump(-1, ' ', true, Json::error_handler_t::replace)};
}

std::vector<Naming> gguf_names(bool pre_norm, bool joined) {
  std::vector<Naming> names{
      {"embedding.weight", "token_embd.weight"},
      {"embedding.positions", "position_embd.weight"},
      {"token_types", "token_types.weight"},
      {"embedding_norm.", "token_embd_norm."},
      {"norm.", "output_norm."},
      {"blocks.#.attention.query_norm.", "blk.#.attn_q_norm."},
      {"blocks.#.attention.key_norm.", "blk.#.attn_k_norm."},
      {"blocks.#.attention_output_norm.", "blk.#.post_attention_norm."},
      {"blocks.#.feed_forward_output_norm.", "blk.#.post_ffw_norm."},
      {"blocks.#.attention_norm.", pre_norm ? "blk.#.attn_norm." : "blk.#.attn_output_norm."},
      {"blocks.#.attention.output.", "blk.#.attn_output."},
      {"blocks.#.feed_forward_norm.", pre_norm ? "blk.#.ffn_norm." : "blk.#.layer_output_norm."},
      {"blocks.#.feed_forward.gate.", "blk.#.ffn_gate."},
      {"blocks.#.feed_forward.up.", "blk.#.ffn_up."},
      {"blocks.#.feed_forward.down.", "blk.#.ffn_down."},
      {"head.output.", "output."}};
  const Naming apart[] = {{"blocks.#.attention.query.", "blk.#.attn_q."},
                          {"blocks.#.attention.key.", "blk.#.attn_k."},
                          {"blocks.#.attention.value.", "blk.#.attn_v."}};
  for (int part = 0; part < 3; ++part) {
    names.push_back(joined ? Naming{apart[part].ours, "blk.#.attn_qkv.", false, part, 3}
                           : apart[part]);
  }
  return names;
}

const Family& gguf_family(const Settings& metadata) {
  const std::string type = metadata.text("general.architecture");
  const Family* found = nullptr;
  std::vector<std::string_view> known;
  for (const Family* family : families) {
    const GgufForm& form = family->gguf;
    if (form.complete == nullptr) continue;
    if (form.sign.empty()) known.push_back(form.architecture);
    if (form.architecture == type &&
        (form.sign.empty() || metadata.has(type + "." + std::string(form.sign))))
      found = family;
  }
  if (found == nullptr) metadata.refuse_value("general.architecture", one_of(known));
  return *found;
}

Json config_of(const Settings& metadata, const Family& family, const std::string& prefix) {
  const int64_t width = read_size(metadata, prefix + "embedding_length");
  expect_size(metadata, prefix + "embedding_length_out", width);
  int64_t length = metadata.integer(prefix + "context_length", 1, max_length);
  // Up to there, a sliding window that the family does not follow hides nothing.
  const int64_t window = metadata.integer(prefix + "attention.sliding_window", 0, INT32_MAX, 0);
  if (window > 0) length = std::min(length, window);
  Json config{{"model_type", family.model_type},
              {"hidden_size", width},
              {"num_attention_heads", read_size(metadata, prefix + "attention.head_count")},
              {"num_hidden_layers", metadata.integer(prefix + "block_count", 1, most_layers)},
              {"intermediate_size", read_size(metadata, prefix + "feed_forward_length")},
              {"max_position_embeddings", length}};
  family.gguf.complete(metadata, prefix, config);
  return config;
}

/// The tokens that the file names, and those that end a turn or a text in the usual vocabularies,
/// which many files leave unnamed.
std::vector<int64_t> gguf_stop_tokens(const GgufFile& file) {
  constexpr std::string_view usual[] = {"<|eot_id|>",   "<|eom_id|>",    "<|end_of_text|>",
                                        "<|im_end|>",   "<|endoftext|>", "<|end|>",
                                        "<end_of_turn>"};
  std::vector<int64_t> stops;
  const std::vector<GgufFile::Scalar> kind = file.values("tokenizer.ggml.model");
  const bool sentencepiece = !kind.empty() && kind[0] == GgufFile::Scalar(std::string("llama"));
  for (const std::string role : {"eos", "eot", "eom"}) {
    const int64_t id = file.integer("tokenizer.ggml." + role + "_token_id", -1, UINT32_MAX,
                                    sentencepiece && role == "eos" ? 2 : -1);
    if (id >= 0 && id <= INT32_MAX) stops.push_back(id);
  }
  const std::vector<GgufFile::Scalar> tokens = file.values("tokenizer.ggml.tokens");
  for (int64_t id = 0; id < std::ssize(tokens); ++id) {
    const auto* text = std::get_if<std::string>(&tokens[id]);
    if (text != nullptr && std::ranges::count(usual, *text) > 0) stops.push_back(id);
  }
  std::ranges::sort(stops);
  stops.erase(std::ranges::unique(stops).begin(), stops.end());
  return stops;
}

/// A file does not say whether to normalise. Where it names a pooling, llama.cpp's programs do.
void read_gguf_pooling(const Settings& metadata, const std::string& key, ModelFiles& model) {
  using Mode = PoolingMode;
  const Mode usual = model.architecture.first().attention.causal ? Mode::last : Mode::mean;
  const Mode modes[] = {usual, Mode::mean, Mode::first, Mode::last};
  model.embedding.columns = model.embedding.width = model.architecture.embedding.width;
  try {
    const int64_t type = metadata.integer(key, 0, 3, 0);
    model.embedding.modes = {modes[type]};
    if (type > 0) model.embedding.steps.emplace_back(normalise_rows);
  } catch (const std::invalid_argument&) {
    model.embedding.refusal = std::current_exception();
  }
}

}  // namespace

const GgufForm& read_gguf_settings(const Checker& check, const GgufFile& file,
                                   const ShapeOf& shape_of, ModelFiles& model) {
  const Settings metadata = model_metadata(check, file);
  if (metadata.text("general.type", "model") != "model")
    metadata.refuse_value("general.type", "model");
  const Family& family = gguf_family(metadata);
  const std::string prefix = std::string(family.gguf.architecture) + ".";
  refuse_keys(metadata, gguf_keys);
  const auto has = [&](const char* tensor) { return shape_of(tensor).size() > 0; };
  if (!has("token_embd.weight")) file.refuse("lacks the weight \"token_embd.weight\"");

  Json config = config_of(metadata, family, prefix);
  config["vocab_size"] = shape_of("token_embd.weight")[0];
  config["tie_word_embeddings"] = !has("output.weight");
  Architecture& architecture = model.architecture =
      read_architecture(Settings(check, metadata.name(), config.dump()));
  warn_of_keys(metadata, {&gguf_keys}, architecture.warnings);
  const bool causal = architecture.first().attention.causal;
  if (metadata.flag(prefix + "attention.causal", causal) != causal) {
    metadata.refuse_value(prefix + "attention.causal", causal ? "true" : "false");
  }
  const bool joined = has("blk.0.attn_qkv.weight");
  for (BlockSpec& block : architecture.stack.blocks) {
    block.attention.bias = has(joined ? "blk.0.attn_qkv.bias" : "blk.0.attn_q.bias");
    block.attention.output_bias = has("blk.0.attn_output.bias");
    block.feed_forward.bias = has("blk.0.ffn_up.bias");
  }
  const Dims types = shape_of("token_types.weight");
  architecture.token_types = types.size() == 2   ? std::min(types[0], layers::max_width)
                             : types.size() == 1 ? 1
                                                 : 0;
  architecture.names = gguf_names(architecture.first().pre_norm, joined);

  model.generation.stop_tokens = gguf_stop_tokens(file);
  model.generation.read_penalty(metadata, "general.sampling.penalty_repeat");
  read_gguf_pooling(metadata, prefix + "pooling_type", model);
  return family.gguf;
}

}  // namespace regard::model
