#include "model/families/architecture.h"

#include "layers/modules/residual_block.h"
#include "model/families/family.h"

namespace regard::model {
namespace {

const Family& family_of(const Settings& config) {
  const std::string type = config.text("model_type");
  std::vector<std::string_view> known;
  for (const Family* family : families) {
    if (family->model_type == type) return *family;
    known.push_back(family->model_type);
  }
  config.refuse_value("model_type", one_of(known));
}

void complete(const Settings& config, StackSpec& stack, int64_t width) {
  for (BlockSpec& block : stack.blocks) {
    try {
      layers::check_options(Checker("has impossible sizes"), block);
    } catch (const std::invalid_argument& error) {
      config.refuse(error.what());
    }
    block.attention = layers::completed(block.attention);
    block.norm.width = width;
  }
}

}  // namespace

Architecture read_architecture(const Settings& config) {
  const Family& family = family_of(config);
  refuse_keys(config, config_keys, "", family.keys);
  refuse_keys(config, *family.keys);
  Architecture model = family.read(config);
  model.family = family.model_type;
  warn_of_keys(config, {&config_keys, family.keys, &generation_keys}, model.warnings);
  const bool causal = model.first().attention.causal;
  if (config.flag("is_causal", causal) != causal)
    config.refuse_value("is_causal", causal ? "true" : "false");
  complete(config, model.stack, model.embedding.width);
  if (model.encoder) complete(config, *model.encoder, model.embedding.width);
  return model;
}

std::optional<std::string> their_name(const Naming& naming, const std::string& ours) {
  std::string pattern(naming.ours);
  std::string theirs(naming.theirs);
  if (const std::size_t at = pattern.find('#'); at != std::string::npos) {
    if (ours.size() <= at) return std::nullopt;
    const std::string number = ours.substr(at, ours.find('.', at) - at);
    pattern.replace(at, 1, number);
    theirs.replace(theirs.find('#'), 1, number);
  }
  if (!ours.starts_with(pattern)) return std::nullopt;
  return theirs + ours.substr(pattern.size());
}

}  // namespace regard::model
