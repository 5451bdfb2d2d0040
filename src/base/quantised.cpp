#include "base/quantised.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace regard {

void quantise(std::span<const float> values, int shift, std::byte* row) {
  const auto width = static_cast<int>(values.size());
  for (int first = 0; first < width; first += 1 << shift) {
    const auto group = values.subspan(first, std::min(1 << shift, width - first));
    // As integers, magnitudes keep their order, and NaN comes above Inf.
    std::int32_t top = 0;
    for (const float value : group)
      top = std::max(top, std::bit_cast<std::int32_t>(std::fabs(value)));
    // The bound keeps 127 · scale finite.
    float scale = std::min(std::bit_cast<float>(top), 3.4e38F) / 127;
    if (top >= std::bit_cast<std::int32_t>(infinity<float>))
      scale = std::numeric_limits<float>::quiet_NaN();
    if (scale < std::numeric_limits<float>::min()) scale = 0;
    write(row + scale_offset(width, shift, first), scale);

    auto* codes = reinterpret_cast<std::int8_t*>(row + first);
    if (!(scale > 0)) {
      std::fill_n(codes, group.size(), 0);
      continue;
    }
    constexpr float shifter = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
    for (const float value : group) {
      *codes++ = static_cast<std::int8_t>(std::bit_cast<std::int32_t>(value / scale + shifter));
    }
  }
}

}  // namespace regard
