#include "model/families/rotary_settings.h"

#include <algorithm>
#include <numbers>

#include "base/limits.h"
#include "base/rotary.h"

namespace regard::model {
namespace {

/// Slows each pair by `factor`, but for the share `kept(pair)` of its frequency.
void slow_down(Rotary& rotary, double factor, const std::function<double(int64_t pair)>& kept) {
  for (int64_t pair = 0; pair < std::ssize(rotary.frequencies); ++pair) {
    const double share = std::clamp(kept(pair), 0.0, 1.0);
    rotary.frequencies[pair] *= share + (1 - share) / factor;
  }
}

/// Llama 3 slows the long waves by a factor, leaves the short ones, and blends those between.
void scale_as_llama3(const Settings& own, double trained, Rotary& rotary) {
  const double factor = own.number("factor");
  const double low = own.number("low_freq_factor");
  const double high = own.number("high_freq_factor");
  if (!(factor >= 1)) own.refuse_value("factor", "at least 1");
  if (!(high > low)) own.refuse_value("high_freq_factor", "more than low_freq_factor");
  slow_down(rotary, factor, [&](int64_t pair) {
    return (trained * rotary.frequencies[pair] / (2 * std::numbers::pi) - low) / (high - low);
  });
}

/// YaRN blends by the pair's index. It also lengthens queries and keys, by the factor that this
/// gives.
double scale_as_yarn(const Settings& own, double trained, double factor, Rotary& rotary) {
  if (!(factor >= 1e-6)) own.refuse_value("factor", "a positive number");
  const auto dims = static_cast<double>(2 * rotary.frequencies.size());
  const auto pair_that_rotates = [&](const char* key, double usual) {
    const double times = own.number(key, 0) == 0 ? usual : own.number(key);
    if (!(times > 0)) own.refuse_value(key, "a positive number");
    return dims * std::log(trained / (times * 2 * std::numbers::pi)) / (2 * std::log(rotary.base));
  };
  const double fast = pair_that_rotates("beta_fast", 32);
  const double slow = pair_that_rotates("beta_slow", 1);
  const bool whole = own.flag("truncate", true);
  const double low = std::max(whole ? std::floor(fast) : fast, 0.0);
  const double high = std::min(whole ? std::ceil(slow) : slow, dims - 1);
  slow_down(rotary, factor, [&](int64_t pair) {
    return 1 - (static_cast<double>(pair) - low) / (high == low ? 0.001 : high - low);
  });
  const auto length = [&](double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
  };
  const double above = own.number("mscale", 0);
  const double below = own.number("mscale_all_dim", 0);
  return own.number("attention_factor",
                    above != 0 && below != 0 ? length(above) / length(below) : length(1));
}

}  // namespace

RotarySource common_rotary(const Settings& config) {
  return {config.members("rope_scaling").empty() ? "rope_parameters" : "rope_scaling",
          config.number("rope_theta", 10000)};
}

RotarySource layer_rotary(const Settings& config, const std::string& layer_type,
                          const std::string& base_key, double base, bool scales) {
  for (const std::string& key : config.members("rope_parameters")) {
    if (!key.ends_with("_attention"))
      config.refuse_value(key, "only full_attention and sliding_attention there");
  }
  const std::string own = "rope_parameters/" + layer_type;
  return {scales && !config.members("rope_scaling").empty() ? "rope_scaling" : own,
          config.number(own + "/rope_theta", config.number(base_key, base))};
}

void read_rotary(const Settings& config, const RotarySource& source,
                 MultiHeadAttentionOptions& attention, Architecture& model) {
  const int64_t head_dim =
      std::min(attention.head_dim.value_or(attention.width / attention.heads), max_head_dim);
  Rotary& rotary = attention.rotary.emplace(
      Rotary{.base = config.number(source.object + "/rope_theta", source.base)});
  rotary.frequencies = rotary_frequencies(rotary.base, head_dim);
  if (!config.has(source.object)) return;
  review_keys(config, rotary_keys, model.warnings, source.object);
  const Settings own = config.within(source.object);
  const std::string key = own.has("rope_type") ? "rope_type" : "type";
  const std::string type = own.text(key, "default");
  const auto trained = [&] {
    const std::string name = "original_max_position_embeddings";
    return static_cast<double>(
        (config.has(name) ? config : own).integer(name, 1, max_length, model.max_length));
  };
  if (type == "linear") {
    const double factor = own.number("factor");
    if (!(factor >= 1e-6)) own.refuse_value("factor", "a positive number");
    for (double& frequency : rotary.frequencies) frequency /= factor;
  } else if (type == "llama3") {
    scale_as_llama3(own, trained(), rotary);
  } else if (type == "yarn") {
    const double factor = own.number("factor", static_cast<double>(model.max_length) / trained());
    const double length = scale_as_yarn(own, trained(), factor, rotary);
    attention.scale = attention.scale.value_or(1 / std::sqrt(head_dim)) * length * length;
    model.max_length = std::max(
        model.max_length, static_cast<int64_t>(std::min<double>(factor * trained(), max_length)));
  } else if (type != "default") {
    own.refuse_value(key, "default, linear, llama3 or yarn");
  }
}

}  // namespace regard::model
