#include "model/files/use_settings.h"

#include <algorithm>

namespace regard::model {

GenerationSettings GenerationSettings::read(const Checker& check,
                                            const std::filesystem::path& folder,
                                            const Settings& config, Warnings& warnings) {
  GenerationSettings settings;
  const std::filesystem::path path = folder / "generation_config.json";
  const bool has_file = std::filesystem::exists(path);
  const Settings own = has_file ? Settings::read(check, path) : config;
  if (has_file) warn_of_keys(own, {&generation_keys}, warnings);
  try {
    const Settings& stops = own.has("eos_token_id") ? own : config;
    for (const std::string& key : stops.members("eos_token_id")) {
      settings.stop_tokens.push_back(stops.integer(key, -1, INT32_MAX));
    }
    const std::string start = "decoder_start_token_id";
    settings.start_token = (own.has(start) ? own : config).integer(start, -1, INT32_MAX, 0);
    refuse_keys(own, generation_keys);
    settings.read_penalty(own, "repetition_penalty");
  } catch (const std::invalid_argument& error) {
    settings.refusal = std::make_exception_ptr(
        std::invalid_argument(std::string(error.what()) +
                              ": to generate without it, take it out of a copy of the folder"));
  }
  return settings;
}

void GenerationSettings::read_penalty(const Settings& settings, const std::string& key) {
  const double penalty = settings.number(key, 1);
  if (!(penalty >= 1e-6 && penalty <= 1e6)) settings.refuse_value(key, "1e-6 to 1e6");
  repetition_penalty = static_cast<float>(penalty);
}

void refuse_adapter(const Checker& check, const std::filesystem::path& folder) {
  if (std::filesystem::exists(folder / "adapter_config.json")) {
    check.refuse(quoted_path(folder),
                 " has an adapter_config.json, expected whole weights: merge the adapter ",
                 "into them, as PEFT's merge_and_unload does");
  }
}

}  // namespace regard::model
