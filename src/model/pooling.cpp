#include "model/pooling.h"

#include <cmath>

#include "base/files/settings.h"

namespace regard::model {
namespace {

struct ModeName {
  Pooling::Mode mode;
  const char* name;  // The value of "pooling_mode".
  const char* flag;  // What earlier files have in its place.
};

constexpr ModeName mode_names[] = {
    {Pooling::Mode::first, "cls", "pooling_mode_cls_token"},
    {Pooling::Mode::max, "max", "pooling_mode_max_tokens"},
    {Pooling::Mode::mean, "mean", "pooling_mode_mean_tokens"},
    {Pooling::Mode::mean_by_root, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    {Pooling::Mode::weighted_mean, "weightedmean", "pooling_mode_weightedmean_tokens"},
    {Pooling::Mode::last, "lasttoken", "pooling_mode_lasttoken"}};

Pooling::Mode read_mode(const Settings& config) {
  const std::vector<std::string> keys = config.members("pooling_mode");
  std::vector<Pooling::Mode> modes;
  for (const auto& [mode, name, flag] : mode_names) {
    if (keys.empty() ? config.flag(flag, false) : config.text(keys[0]) == name) {
      modes.push_back(mode);
    }
  }
  if (modes.size() > 1 || keys.size() > 1) config.refuse("has several pooling modes, expected one");
  if (modes.empty() && !keys.empty()) {
    config.refuse_value(keys[0], "cls, max, mean, mean_sqrt_len_tokens, weightedmean or lasttoken");
  }
  return modes.empty() ? Pooling::Mode::mean : modes[0];
}

}  // namespace

Pooling Pooling::read(const Checker& check, const std::filesystem::path& folder,
                      bool last_by_default, Warnings& warnings) {
  Pooling pooling{last_by_default ? Mode::last : Mode::mean};
  if (!std::filesystem::exists(folder / "modules.json")) return pooling;
  const Settings modules = Settings::read(check, folder / "modules.json");
  const std::vector<std::string> keys = modules.members("");
  constexpr std::string_view order[] = {".Transformer", ".Pooling", ".Normalize"};
  for (std::size_t index = 0; index < std::max<std::size_t>(keys.size(), 2); ++index) {
    const std::string key = std::to_string(index) + "/type";
    const std::string type = modules.text(key);
    if (index >= std::size(order) || !type.starts_with("sentence_transformers.") ||
        !type.ends_with(order[index])) {
      modules.refuse_value(key, "Transformer, then Pooling, then at most Normalize");
    }
  }
  for (const std::string& key : keys) review_keys(modules, module_keys, warnings, key);
  if (!modules.text("0/path", "").empty())
    modules.refuse_value("0/path", "the model's own folder, \"\"");
  const auto config_of = [&](const std::string& key) {
    const std::filesystem::path place = modules.text(key, "");
    if (place != place.filename() || place == "..") modules.refuse_value(key, "a folder's name");
    return place.empty() ? place : folder / place / "config.json";
  };
  if (std::filesystem::exists(config_of("2/path"))) {
    review_keys(Settings::read(check, config_of("2/path")), normalize_keys, warnings);
  }
  if (config_of("1/path").empty()) modules.refuse_value("1/path", "a folder's name");
  const Settings config = Settings::read(check, config_of("1/path"));
  review_keys(config, pooling_keys, warnings);
  return {read_mode(config), keys.size() == 3};
}

void Pooling::pool(const layers::ConstMatrix& states, float* out) const {
  const int64_t width = states.columns;
  std::copy_n(states.row(mode == Mode::last ? states.rows - 1 : 0), width, out);
  double divisor = 1;
  for (int64_t token = 1; token < states.rows && mode != Mode::first && mode != Mode::last;
       ++token) {
    const float* row = states.row(token);
    const float weight = mode == Mode::weighted_mean ? static_cast<float>(token + 1) : 1;
    if (mode == Mode::max) {
      for (int64_t i = 0; i < width; ++i) out[i] = std::max(out[i], row[i]);
    } else {
      for (int64_t i = 0; i < width; ++i) out[i] += weight * row[i];
      divisor += weight;
    }
  }
  if (mode == Mode::mean_by_root) divisor = std::sqrt(divisor);
  if (normalises) {
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += double{out[i]} * out[i];
    divisor = std::max(std::sqrt(squares), 1e-12 * divisor);
  }
  for (int64_t i = 0; i < width; ++i) out[i] = static_cast<float>(out[i] / divisor);
}

}  // namespace regard::model
