#pragma once

#include <cstdint>

namespace regard {

/// `gelu` is the exact form, and `gelu_tanh` the approximation that GPT-2 uses.
enum class Activation : std::uint8_t { gelu, gelu_tanh, silu, relu };

}  // namespace regard
