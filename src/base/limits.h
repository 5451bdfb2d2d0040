// The largest sizes that calls take. docs/attention.md and docs/layers.md state them.
#pragma once

#include <cstdint>

namespace regard {

constexpr std::int64_t max_head_dim = 4096;
/// Of a sequence.
constexpr std::int64_t max_length = (std::int64_t{1} << 31) - 1;
constexpr int max_threads = 4096;

}  // namespace regard
