// GGUF files: typed metadata, a list of tensors, and the tensors' bytes.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "base/errors.h"
#include "base/format.h"
#include "base/os/file.h"

namespace regard {

/// One file. Its constructor checks every count and length against the file's size, and keeps
/// neither texts nor arrays. So a damaged header can make nothing large be allocated.
class GgufFile {
 public:
  using Scalar = std::variant<bool, int64_t, double, std::string>;

  struct Tensor {
    Dims shape;  // Outermost first, which is the reverse of the file's order.
    const Format* format;
    int64_t offset;  // In the file.
    int64_t bytes;
  };

  GgufFile(const Checker& check, const std::filesystem::path& path);

  /// Throws std::invalid_argument, with the file's name before `parts`.
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    check_.refuse(quoted_path(file_.path()), " ", parts...);
  }

  const InputFile& file() const { return file_; }
  const std::map<std::string, Tensor>& tensors() const { return tensors_; }

  std::vector<std::string> keys() const;
  bool has(const std::string& key) const { return entries_.contains(key); }
  bool is_array(const std::string& key) const { return entries_.at(key).is_array; }
  /// An array's elements, a lone value, or nothing if there is no such key.
  std::vector<Scalar> values(const std::string& key) const;
  /// Refuses a value that is no integer in this range.
  int64_t integer(const std::string& key, int64_t low, int64_t high, int64_t absent) const;

 private:
  class Cursor;
  struct Entry {
    std::uint32_t type;
    bool is_array;
    int64_t count;
    int64_t offset;
  };

  void read_entry(Cursor& cursor);
  void read_tensor(Cursor& cursor);
  void place_tensors(int64_t header_end);

  Checker check_;
  InputFile file_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace regard
