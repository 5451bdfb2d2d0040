// Gives a fuzzer's input to a reader as a file.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>

inline void require(bool condition) {
  if (!condition) std::abort();
}

/// Gives `load` the path of a file with these bytes. It may refuse, in the name of `function`.
inline void load_bytes(const std::string& bytes, const char* function,
                       const std::function<void(const std::string&)>& load) {
  static const int file = memfd_create("input", 0);
  require(ftruncate(file, 0) == 0 &&
          pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes));
  try {
    load("/proc/self/fd/" + std::to_string(file));
  } catch (const std::invalid_argument& refusal) {
    require(std::strstr(refusal.what(), function) != nullptr);
  }
}

inline void load_safetensors(std::string bytes, const char* function,
                             const std::function<void(const std::string&)>& load) {
  const std::size_t size = bytes.size();
  // No mutation would pass a real checksum. So in this build all are 0, and so are the inputs'.
  const std::string key = R"("crc32":")";
  if (const std::size_t found = bytes.find(key); found != std::string::npos) {
    for (std::size_t at = found + key.size(); at < size && bytes[at] != '"'; ++at) {
      if (std::isxdigit(static_cast<unsigned char>(bytes[at])) != 0) bytes[at] = '0';
    }
  }
  load_bytes(bytes, function, load);

  // And again with the header's length mended, so that mutations may lengthen or shorten it.
  if (const std::size_t end = bytes.find("]}}", 8); end != std::string::npos) {
    const std::uint64_t length = std::min(bytes.find_first_not_of(' ', end + 3), size) - 8;
    if (std::memcmp(bytes.data(), &length, 8) == 0) return;
    std::memcpy(bytes.data(), &length, 8);
    load_bytes(bytes, function, load);
  }
}
