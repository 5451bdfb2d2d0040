#include "base/os/file.h"

#include <windows.h>

#include <algorithm>
#include <utility>

namespace regard {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* action, const fs::path& path) {
  const auto error = static_cast<int>(GetLastError());
  throw fs::filesystem_error(action, path, std::error_code(error, std::system_category()));
}

/// Null if it cannot be opened.
void* open_file(const fs::path& path, DWORD access, DWORD disposition) {
  void* handle =
      CreateFileW(path.c_str(), access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                  nullptr, disposition, FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  return handle == INVALID_HANDLE_VALUE ? nullptr : handle;
}

/// A pipe could block for ever, and a device cannot be replaced.
void require_regular(void* handle, const char* action, const fs::path& path) {
  if (GetFileType(handle) != FILE_TYPE_DISK) refuse_file(action, path, std::errc::invalid_seek);
  BY_HANDLE_FILE_INFORMATION status;
  if (GetFileInformationByHandle(handle, &status) == 0) fail(action, path);
  if ((status.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0)
    refuse_file(action, path, std::errc::is_a_directory);
}

/// Repeats `transfer`, ReadFile or WriteFile, until all is done. Each has its own offset, so
/// threads can share the file.
template <class Byte, class Transfer>
bool transfer_all(const Transfer& transfer, void* file, std::span<Byte> bytes,
                  std::int64_t offset) {
  while (!bytes.empty()) {
    OVERLAPPED place{};
    place.Offset = static_cast<DWORD>(offset);
    place.OffsetHigh = static_cast<DWORD>(offset >> 32);
    const auto most = static_cast<DWORD>(std::min<std::size_t>(bytes.size(), 1 << 30));
    DWORD count = 0;
    if (transfer(file, bytes.data(), most, &count, &place) == 0) return false;
    SetLastError(ERROR_HANDLE_EOF);
    if (count == 0) return false;
    bytes = bytes.subspan(count);
    offset += count;
  }
  return true;
}

}  // namespace

void Descriptor::close() {
  if (handle != nullptr) CloseHandle(std::exchange(handle, nullptr));
}

Descriptor::~Descriptor() {
  close();
}

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  file_.handle = open_file(path_, GENERIC_READ, OPEN_EXISTING);
  if (file_.handle == nullptr) fail("cannot read", path_);
  require_regular(file_.handle, "cannot read", path_);
  LARGE_INTEGER size;
  if (GetFileSizeEx(file_.handle, &size) == 0) fail("cannot read", path_);
  size_ = size.QuadPart;
}

void InputFile::read(std::int64_t offset, std::span<std::byte> bytes) const {
  if (!transfer_all(ReadFile, file_.handle, bytes, offset)) fail("cannot read", path_);
}

ReplacingFile::ReplacingFile(fs::path path) : path_(std::move(path)), target_(follow_links(path_)) {
  Descriptor earlier;
  earlier.handle = open_file(target_, FILE_READ_ATTRIBUTES, OPEN_EXISTING);
  if (earlier.handle != nullptr) require_regular(earlier.handle, "cannot write", path_);
  temporary_ = temporary_name();
  file_.handle = open_file(temporary_, GENERIC_WRITE, CREATE_NEW);
  check(file_.handle != nullptr);
}

ReplacingFile::~ReplacingFile() {
  file_.close();
  if (!temporary_.empty()) DeleteFileW(temporary_.c_str());
}

void ReplacingFile::check(bool succeeded) const {
  if (!succeeded) fail("cannot write", path_);
}

void ReplacingFile::write(std::int64_t offset, std::span<const std::byte> bytes) {
  check(transfer_all(WriteFile, file_.handle, bytes, offset));
}

void ReplacingFile::commit() {
  check(FlushFileBuffers(file_.handle) != 0);
  file_.close();
  check(MoveFileExW(temporary_.c_str(), target_.c_str(),
                    MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH) != 0);
  temporary_.clear();
}

}  // namespace regard
