#include "model/families/family.h"

#include <algorithm>
#include <numbers>

#include "base/limits.h"
#include "base/rotary.h"
#include "layers/matrix.h"

namespace regard::model {
namespace {

/// Llama 3 slows the long waves by a factor, leaves the short ones, and blends those between.
void scale_as_llama3(const Settings& config, const std::string& prefix, int64_t window,
                     Rotary& rotary) {
  const double factor = config.number(prefix + "factor");
  const double low = config.number(prefix + "low_freq_factor");
  const double high = config.number(prefix + "high_freq_factor");
  if (!(factor >= 1)) config.refuse_value(prefix + "factor", "at least 1");
  if (!(high > low)) config.refuse_value(prefix + "high_freq_factor", "more than low_freq_factor");
  const std::string key = "original_max_position_embeddings";
  const auto trained = static_cast<double>(
      config.integer(config.has(key) ? key : prefix + key, 1, max_length, window));
  for (double& frequency : rotary.frequencies) {
    const double rotations = trained * frequency / (2 * std::numbers::pi);
    const double kept = std::clamp((rotations - low) / (high - low), 0.0, 1.0);
    frequency *= kept + (1 - kept) / factor;
  }
}

}  // namespace

int64_t read_size(const Settings& config, const std::string& key, std::optional<int64_t> absent) {
  return config.integer(key, 1, layers::max_width, absent);
}

Activation read_activation(const Settings& config, const std::string& key,
                           const std::string& absent) {
  const std::string name = config.text(key, absent);
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") {
    return Activation::gelu_tanh;
  }
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "relu") return Activation::relu;
  config.refuse_value(key, "gelu, gelu_new, gelu_pytorch_tanh, gelu_fast, silu, swish or relu");
}

std::vector<BlockSpec> repeated(const BlockSpec& block, const Settings& config,
                                const std::string& key) {
  return std::vector(config.integer(key, 1, most_layers), block);
}

std::string rotary_object(const Settings& config) {
  return config.members("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
}

Rotary read_rotary(const Settings& config, int64_t head_dim, int64_t trained) {
  const std::string prefix = rotary_object(config) + "/";
  Rotary rotary{.base = config.number(prefix + "rope_theta", config.number("rope_theta", 10000))};
  rotary.frequencies = rotary_frequencies(rotary.base, std::min(head_dim, max_head_dim));
  const std::string key = prefix + (config.has(prefix + "rope_type") ? "rope_type" : "type");
  const std::string type = config.text(key, "default");
  if (type == "llama3") {
    scale_as_llama3(config, prefix, trained, rotary);
  } else if (type != "default") {
    config.refuse_value(key, "default or llama3");
  }
  return rotary;
}

bool read_class(const Settings& config, const std::string& stem, const std::string& language_model,
                Architecture& model) {
  const std::string key = "architectures/0";
  const bool causal = model.first().attention.causal;
  model.name = config.text(key, stem + (causal ? language_model : "Model"));
  if (model.name == stem + language_model || model.name == stem + "ForPreTraining") return true;
  for (const char* task :
       {"Model", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"}) {
    if (model.name == stem + task) return false;
  }
  config.refuse_value(key, stem + language_model + " or " + stem + "Model");
}

}  // namespace regard::model
