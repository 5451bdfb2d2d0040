#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace regard {

/// The CRC-32 of zlib and PNG. `before` is that of the bytes that came before these.
std::uint32_t crc32(std::span<const std::byte> bytes, std::uint32_t before = 0);

}  // namespace regard
