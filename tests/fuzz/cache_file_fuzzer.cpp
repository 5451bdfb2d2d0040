// A libFuzzer target for the safetensors reader and the cache's loader.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <string>

#include "base/crc32.h"
#include "cache/cache_file.h"

// No mutation would pass a real checksum. So here every checksum is 0, and so are the inputs'.
std::uint32_t regard::crc32(std::span<const std::byte> /*bytes*/, std::uint32_t /*before*/) {
  return 0;
}

namespace {

void require(bool condition) {
  if (!condition) std::abort();
}

/// What the rest of the library assumes of any cache.
void check(const regard::PageStore& store, std::size_t file_size) {
  require(static_cast<std::size_t>(store.bytes_used()) <= file_size);
  require(store.bytes_used() <= store.options().max_bytes.value_or(INT64_MAX));
  for (const auto& [id, sequence] : store.sequences()) {
    require(id >= 0 && id < store.next_id() &&
            std::ssize(sequence.lengths) == store.options().layers);
    for (const std::int64_t length : sequence.lengths) {
      require(length >= 0 &&
              regard::ceil_div(length, store.options().page_size) == std::ssize(sequence.pages));
    }
    for (const regard::Page& page : sequence.pages)
      std::memset(page.get(), 0, store.layout().page_bytes());
  }
}

void load(const std::string& bytes) {
  static const int file = memfd_create("input", 0);
  require(ftruncate(file, 0) == 0 &&
          pwrite(file, bytes.data(), bytes.size(), 0) == std::ssize(bytes));
  try {
    check(*regard::load_cache("/proc/self/fd/" + std::to_string(file)), bytes.size());
  } catch (const std::invalid_argument& refusal) {
    require(std::strstr(refusal.what(), "KVCache.load: ") != nullptr);
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::string bytes(data, data + size);
  const std::string key = R"("crc32":")";
  if (const std::size_t found = bytes.find(key); found != std::string::npos) {
    for (std::size_t at = found + key.size(); at < size && bytes[at] != '"'; ++at) {
      if (std::isxdigit(static_cast<unsigned char>(bytes[at])) != 0) bytes[at] = '0';
    }
  }
  load(bytes);

  // And again with the header's length mended, so that mutations may lengthen or shorten it.
  if (const std::size_t end = bytes.find("]}}", 8); end != std::string::npos) {
    const std::uint64_t length = std::min(bytes.find_first_not_of(' ', end + 3), size) - 8;
    if (std::memcmp(bytes.data(), &length, 8) == 0) return 0;
    std::memcpy(bytes.data(), &length, 8);
    load(bytes);
  }
  return 0;
}
