// Rotary positions, as config.json describes them.
#pragma once

#include "model/families/architecture.h"

namespace regard::model {

/// Where they stand: an object such as "rope_parameters", and the base if that has none.
struct RotarySource {
  std::string object;
  double base;
};

/// For a model whose layers all rotate alike.
RotarySource common_rotary(const Settings& config);
/// For one kind of layer. The older form has the base under `base_key`, and a "rope_scaling", which
/// counts if it `scales` this kind.
RotarySource layer_rotary(const Settings& config, const std::string& layer_type,
                          const std::string& base_key, double base, bool scales);

/// Gives `attention` its frequencies, and under YaRN a larger scale and the model a longer window.
void read_rotary(const Settings& config, const RotarySource& source,
                 MultiHeadAttentionOptions& attention, Architecture& model);

}  // namespace regard::model
