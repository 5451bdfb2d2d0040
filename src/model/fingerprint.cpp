// The first block's settings enter in a fixed order, which context version 1 has. Any other setting
// enters by name, and only where it differs from its default or from the first block's. So a
// new one leaves earlier fingerprints as they are. The numbers of the enumerations must stay too.
#include "model/fingerprint.h"

#include <map>

#include "base/files/crc32.h"

namespace regard::model {
namespace {

/// As float32, since the last bit of a power differs between libraries.
using Numbers = std::vector<float>;

struct Described {
  std::map<std::string, Numbers> fixed;  // In the fixed order, or fixed by the family.
  std::map<std::string, Numbers> by_name;
};

Numbers numbers(const auto&... values) {
  return {static_cast<float>(values)...};
}

/// The bindings fail to compile when a struct gains a field. Sizes, biases, gating and further
/// sublayers are left out, since the tensors show them.
Described describe(const BlockSpec& block) {
  const auto& [attention, feed_forward, norm, pre_norm, norm_bias, attention_norm, head_norms,
               output_norms, cross_attention] = block;
  const auto& [width, heads, kv_heads, head_dim, source_width, scale, causal, window, rotary, bias,
               output_bias] = attention;
  const auto& [inputs, hidden, activation, gated, feed_forward_bias] = feed_forward;
  const auto& [norm_width, kind, epsilon] = norm;
  const auto& [base, frequencies] = rotary.value_or(Rotary{});
  return {.fixed = {{"heads", numbers(heads)},
                    {"scale", numbers(scale.value_or(0))},
                    {"activation", numbers(activation)},
                    {"epsilon", numbers(epsilon)},
                    {"frequencies", {frequencies.begin(), frequencies.end()}},
                    {"causal", numbers(causal)},
                    {"norm", numbers(kind, pre_norm)}},
          .by_name = {{"window", numbers(window.left.value_or(-1), window.right.value_or(-1))}}};
}

}  // namespace

std::string fingerprint_of(const Architecture& model, std::uint32_t tensors, DType rounded_to,
                           const std::string& quantization) {
  std::uint32_t sum = tensors;
  const auto add = [&](const auto& values) { sum = crc32(std::as_bytes(std::span(values)), sum); };
  const Described first = describe(model.first());
  for (const char* name : {"heads", "scale", "activation", "epsilon"}) add(first.fixed.at(name));
  add(numbers(rounded_to));
  add(first.fixed.at("frequencies"));

  const Described defaults = describe({});
  for (int64_t layer = 0; layer < model.layers(); ++layer) {
    const Described own = describe(model.stack.blocks[layer]);
    const auto add_changes = [&](const auto& settings, const auto& usual) {
      for (const auto& [name, values] : settings) {
        if (values == usual.at(name)) continue;
        add(std::to_string(layer) + "." + name);
        add(values);
      }
    };
    add_changes(own.fixed, first.fixed);
    add_changes(own.by_name, defaults.by_name);
  }
  const std::string name = model.family + "-" + std::to_string(sum);
  return quantization.empty() ? name : name + " in " + quantization;
}

}  // namespace regard::model
