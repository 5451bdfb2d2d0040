#pragma once

#include <cstdint>

namespace regard {

/// `gelu` is the exact form, and `gelu_tanh` the approximation that GPT-2 uses.
enum class Activation : std::uint8_t { gelu = 0, gelu_tanh = 1, silu = 2, relu = 3 };

}  // namespace regard
