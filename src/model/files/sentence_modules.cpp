// The modules that sentence-transformers puts after a transformer.
#include "layers/modules/dense.h"
#include "model/files/tensors.h"
#include "model/files/use_settings.h"

namespace regard::model {
namespace {

struct ModeName {
  PoolingMode mode;
  const char* name;  // In "pooling_mode".
  const char* flag;  // What earlier files have in its place.
};

constexpr ModeName mode_names[] = {
    {PoolingMode::first, "cls", "pooling_mode_cls_token"},
    {PoolingMode::max, "max", "pooling_mode_max_tokens"},
    {PoolingMode::mean, "mean", "pooling_mode_mean_tokens"},
    {PoolingMode::mean_by_root, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    {PoolingMode::weighted_mean, "weightedmean", "pooling_mode_weightedmean_tokens"},
    {PoolingMode::last, "lasttoken", "pooling_mode_lasttoken"}};

std::vector<PoolingMode> read_modes(const Settings& config) {
  const std::vector<std::string> keys = config.members("pooling_mode");
  if (keys.size() > 64) config.refuse("has ", keys.size(), " pooling modes, expected at most 64");
  std::vector<PoolingMode> modes;
  for (const std::string& key : keys) {
    const auto* found = std::ranges::find(mode_names, config.text(key), &ModeName::name);
    if (found == std::end(mode_names))
      config.refuse_value(key, "cls, max, mean, mean_sqrt_len_tokens, weightedmean or lasttoken");
    modes.push_back(found->mode);
  }
  for (const ModeName& each : mode_names) {
    if (keys.empty() && config.flag(each.flag, false)) modes.push_back(each.mode);
  }
  return modes.empty() ? std::vector{PoolingMode::mean} : modes;
}

layers::Nonlinearity read_function(const Settings& config) {
  const std::string key = "activation_function";
  const std::string path = config.text(key, "torch.nn.Tanh");
  const std::string name = path.starts_with("torch.") ? path.substr(path.rfind('.') + 1) : "";
  if (name == "Identity") return {};
  if (name == "Tanh") return layers::Tanh{};
  if (name == "ReLU") return Activation::relu;
  if (name == "GELU") return Activation::gelu;
  if (name == "SiLU") return Activation::silu;
  config.refuse_value(key, "PyTorch's Identity, Tanh, ReLU, GELU or SiLU");
}

void add_dense(const Checker& check, const std::filesystem::path& place,
               EmbeddingSettings& settings, Warnings& warnings) {
  const Settings config = Settings::read(check, place / "config.json");
  review_keys(config, dense_keys, warnings);
  const LinearOptions sizes{config.integer("in_features", settings.width, settings.width),
                            config.integer("out_features", 1, layers::max_width),
                            config.flag("bias", true)};
  if (!std::filesystem::exists(place / "model.safetensors"))
    check.refuse(place, " has no model.safetensors, expected the Dense module's weights");
  SafetensorsReader file(check, place / "model.safetensors");
  const auto set = std::make_shared<layers::WeightSet>(
      [&](const std::string& name, const Dims& shape) -> const Format& {
        return format_of(expect_floats(file, name, shape));
      });
  const layers::Dense dense(*set, "linear.", sizes, read_function(config));
  const bool adds = config.flag("use_residual", false);
  std::optional<layers::Linear> shortcut;
  if (adds && sizes.inputs != sizes.outputs)
    shortcut.emplace(*set, "residual.", LinearOptions{sizes.inputs, sizes.outputs, false});
  set->allocate();
  for (const layers::Weights& weights : set->all()) {
    weights.clear_padding();
    const Destination all{&weights};
    read_tensor(file, weights.name(), false, {&all, 1});
  }
  settings.width = sizes.outputs;
  settings.steps.emplace_back(
      [set, dense, shortcut, adds](layers::Pass& pass, const layers::Matrix& x) {
        const layers::Matrix y = dense.forward(pass, x);
        if (shortcut) shortcut->forward(pass, x, y, y);
        for (int64_t row = 0; adds && !shortcut && row < y.rows; ++row)
          std::transform(x.row(row), x.row(row) + x.columns, y.row(row), y.row(row), std::plus());
        return y;
      });
}

void read_modules(const Checker& check, const std::filesystem::path& folder,
                  EmbeddingSettings& settings, Warnings& warnings) {
  const Settings modules = Settings::read(check, folder / "modules.json");
  const int64_t count = std::max<int64_t>(std::ssize(modules.members("")), 2);
  if (count > 64) modules.refuse("has ", count, " modules, expected at most 64");
  for (int64_t index = 0; index < count; ++index) {
    const std::string key = std::to_string(index);
    const std::string type = modules.text(key + "/type");
    const std::string kind =
        type.starts_with("sentence_transformers.") ? type.substr(type.rfind('.') + 1) : "";
    if (index < 2 ? kind != (index == 0 ? "Transformer" : "Pooling")
                  : kind != "Dense" && kind != "Normalize")
      modules.refuse_value(key + "/type", "Transformer, then Pooling, then Dense or Normalize");
    review_keys(modules, module_keys, warnings, key);
    const std::filesystem::path name = modules.text(key + "/path", "");
    if (index == 0 && !name.empty()) modules.refuse_value("0/path", "the model's own folder, \"\"");
    if (index == 0) continue;
    if (name != name.filename() || name == ".." || (name.empty() && kind != "Normalize"))
      modules.refuse_value(key + "/path", "a folder's name");
    const std::filesystem::path path = folder / name / "config.json";
    if (kind == "Dense") {
      add_dense(check, folder / name, settings, warnings);
    } else if (kind == "Normalize") {
      if (!name.empty() && std::filesystem::exists(path))
        review_keys(Settings::read(check, path), normalize_keys, warnings);
      settings.steps.emplace_back(normalise_rows);
    } else {
      const Settings config = Settings::read(check, path);
      review_keys(config, pooling_keys, warnings);
      settings.modes = read_modes(config);
      settings.includes_prompt = config.flag("include_prompt", true);
      settings.width *= std::ssize(settings.modes);
    }
  }
}

}  // namespace

EmbeddingSettings EmbeddingSettings::read(const Checker& check, const std::filesystem::path& folder,
                                          int64_t width, bool last_by_default, Warnings& warnings) {
  EmbeddingSettings settings;
  settings.width = settings.columns = width;
  if (last_by_default) settings.modes = {PoolingMode::last};
  try {
    if (std::filesystem::exists(folder / "modules.json"))
      read_modules(check, folder, settings, warnings);
    settings.columns = settings.width;
    const std::filesystem::path path = folder / "config_sentence_transformers.json";
    if (!std::filesystem::exists(path)) return settings;
    const Settings own = Settings::read(check, path);
    review_keys(own, sentence_model_keys, warnings);
    settings.columns =
        std::min(own.integer("truncate_dim", 1, INT32_MAX, settings.width), settings.width);
  } catch (const std::invalid_argument&) {
    settings.refusal = std::current_exception();
  }
  return settings;
}

layers::Matrix EmbeddingSettings::embed(layers::Pass& pass, const layers::ConstMatrix& states,
                                        layers::Integers offsets, int64_t prompt_tokens) const {
  layers::Matrix rows = pool(pass, states, offsets, modes, includes_prompt ? 0 : prompt_tokens);
  for (const auto& step : steps) rows = step(pass, rows);
  return rows;
}

}  // namespace regard::model
