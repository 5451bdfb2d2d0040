#include "base/files/crc32.h"

#include <array>

namespace regard {
namespace {

constexpr std::size_t stride = 16;

/// tables[n][byte] is what that byte adds to the remainder when n more bytes follow it.
constexpr auto tables = [] {
  std::array<std::array<std::uint32_t, 256>, stride> made{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : made) {
      for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * 0xedb88320;
      table[byte] = remainder;
    }
  }
  return made;
}();

}  // namespace

std::uint32_t crc32(std::span<const std::byte> bytes, std::uint32_t before) {
  std::uint32_t remainder = ~before;
  for (; bytes.size() >= stride; bytes = bytes.subspan(stride)) {
    const auto entry = [&](std::size_t at, std::uint32_t mix) {
      return tables[stride - 1 - at][(std::to_integer<std::uint32_t>(bytes[at]) ^ mix) & 0xff];
    };
    std::uint32_t sum = 0;  // The bytes that need not wait for the remainder come first.
    for (std::size_t at = 4; at < stride; ++at) sum ^= entry(at, 0);
    for (std::size_t at = 0; at < 4; ++at) sum ^= entry(at, remainder >> 8 * at);
    remainder = sum;
  }
  for (const std::byte byte : bytes) {
    remainder =
        remainder >> 8 ^ tables[0][(remainder ^ std::to_integer<std::uint32_t>(byte)) & 0xff];
  }
  return ~remainder;
}

}  // namespace regard
