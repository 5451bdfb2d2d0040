// Reading a file, and replacing one in a single step. What the operating system refuses becomes a
// std::filesystem::filesystem_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

namespace regard {

[[noreturn]] inline void refuse_file(const char* action, const std::filesystem::path& path,
                                     std::errc error) {
  throw std::filesystem::filesystem_error(action, path, std::make_error_code(error));
}

/// Closes a file descriptor, or on Windows a handle.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

#ifdef _WIN32
  void close();
  void* handle = nullptr;
#else
  int number = -1;
#endif
};

class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::int64_t size() const { return size_; }
  void read(std::int64_t offset, std::span<std::byte> bytes) const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
  std::int64_t size_ = 0;
};

/// Until `commit`, whatever is at the path stays as it was.
class ReplacingFile {
 public:
  explicit ReplacingFile(std::filesystem::path path);
  ReplacingFile(const ReplacingFile&) = delete;
  ReplacingFile& operator=(const ReplacingFile&) = delete;
  ~ReplacingFile();

  void write(std::int64_t offset, std::span<const std::byte> bytes);
  /// Flushes the file to the disk, and gives it its name.
  void commit();

 private:
  static std::filesystem::path follow_links(const std::filesystem::path& path);
  std::filesystem::path temporary_name() const;
  void check(bool succeeded) const;

  std::filesystem::path path_;       // As the caller gave it.
  std::filesystem::path target_;     // With links followed.
  std::filesystem::path temporary_;  // Empty while the file has no name.
  Descriptor file_;
};

}  // namespace regard
