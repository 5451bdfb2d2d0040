// Safetensors files: the length of a JSON header in 8 bytes, the header, and the tensors' bytes.
//
// Those that we write have checksums. The first entry of their metadata, "crc32", lists in hex the
// CRC-32 of the header from the end of that first number on, and then each tensor's in file order.
#pragma once

#include <bit>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/errors.h"
#include "base/os/file.h"
#include "base/shapes.h"

namespace regard {

static_assert(std::endian::native == std::endian::little,
              "Tensors are stored as they lie in memory.");

using Metadata = std::map<std::string, std::string>;

struct TensorInfo {
  std::string name;
  DType dtype;
  Dims shape;
};

/// Refuses metadata that no file could hold.
void check_metadata(const Checker& check, const Metadata& metadata);

class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, const Metadata& metadata,
                    const std::vector<TensorInfo>& tensors);

  /// Takes the tensors' bytes in order, in pieces of any size.
  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  void flush();

  ReplacingFile file_;
  std::string header_;
  std::vector<int64_t> ends_;  // Of each tensor, within the data.
  std::vector<std::uint32_t> checksums_;
  std::size_t tensor_ = 0;  // The one being written.
  int64_t written_ = 0;     // The buffer included.
  std::vector<std::byte> buffer_;
};

/// Its constructor makes sure that the tensors fill the file exactly. So whatever is allocated for
/// a tensor afterwards is no larger than the file.
class SafetensorsReader {
 public:
  SafetensorsReader(const Checker& check, const std::filesystem::path& path);

  /// Throws std::invalid_argument, with the file's name before `parts`.
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    check_.refuse(quoted_path(file_.path()), " ", parts...);
  }

  const Metadata& metadata() const { return metadata_; }
  /// Refuses a file without checksums, or whose header has changed. From here on each tensor is
  /// checked as its last byte is read.
  void require_checksums();

  bool has(const std::string& name) const { return entries_.contains(name); }
  const TensorInfo& info(const std::string& name) const { return entry(name).info; }
  void expect(const TensorInfo& expected) const;
  /// Reads the tensor's next bytes.
  void read(const std::string& name, std::span<std::byte> bytes);

 private:
  struct Entry {
    TensorInfo info;  // Its type may be none that Regard knows.

    int64_t begin;  // Within the data.
    int64_t end;
    int64_t next = begin;
    std::uint32_t checksum = 0;  // Of the bytes read so far.
    std::optional<std::uint32_t> expected_checksum{};
  };

  void read_header();
  void parse_header();
  std::vector<Entry*> in_file_order();
  const Entry& entry(const std::string& name) const;

  Checker check_;
  InputFile file_;
  std::string header_;
  Metadata metadata_;
  std::map<std::string, Entry> entries_;
};

/// Text from a file, made safe to put in a message: in quotes, in ASCII, and short.
std::string printable(std::string_view text);

}  // namespace regard
