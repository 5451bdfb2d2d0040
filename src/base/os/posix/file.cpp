#include "base/os/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <utility>

namespace regard {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* action, const fs::path& path, int error) {
  refuse_file(action, path, static_cast<std::errc>(error));
}

/// A pipe could block for ever, and renaming would replace a device.
void require_regular(const struct stat& status, const char* action, const fs::path& path) {
  if (!S_ISREG(status.st_mode)) fail(action, path, S_ISDIR(status.st_mode) ? EISDIR : ESPIPE);
}

/// Repeats `transfer`, pread or pwrite, until all is done. Returns 0, or the error.
template <class Byte, class Transfer>
int transfer_all(const Transfer& transfer, int file, std::span<Byte> bytes, std::int64_t offset) {
  while (!bytes.empty()) {
    const std::size_t most = std::min<std::size_t>(bytes.size(), 1 << 30);  // macOS refuses 2 GB.
    const ssize_t count = transfer(file, bytes.data(), most, offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count < 0 ? errno : EIO;
    bytes = bytes.subspan(count);
    offset += count;
  }
  return 0;
}

}  // namespace

Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

InputFile::InputFile(fs::path path) : path_(std::move(path)) {
  struct stat status{};
  file_.number = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file_.number < 0 || fstat(file_.number, &status) != 0) fail("cannot read", path_, errno);
  require_regular(status, "cannot read", path_);
  size_ = status.st_size;
}

void InputFile::read(std::int64_t offset, std::span<std::byte> bytes) const {
  if (const int error = transfer_all(pread, file_.number, bytes, offset))
    fail("cannot read", path_, error);
}

ReplacingFile::ReplacingFile(fs::path path) : path_(std::move(path)), target_(follow_links(path_)) {
  struct stat earlier{};
  const bool replaces = stat(target_.c_str(), &earlier) == 0;
  if (replaces) require_regular(earlier, "cannot write", path_);
  const mode_t mode = replaces ? earlier.st_mode & 0777 : 0666;

#ifdef O_TMPFILE
  // A file without a name leaves nothing behind if the process is killed. Naming it takes /proc.
  if (access("/proc/self/fd", X_OK) == 0) {
    file_.number = open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  }
#endif
  if (file_.number < 0) {
    temporary_ = temporary_name();
    file_.number = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    check(file_.number >= 0);
  }
  if (replaces) fchmod(file_.number, mode);  // Undoes the umask, where the file system has modes.
}

ReplacingFile::~ReplacingFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void ReplacingFile::check(bool succeeded) const {
  if (!succeeded) fail("cannot write", path_, errno);
}

void ReplacingFile::write(std::int64_t offset, std::span<const std::byte> bytes) {
  if (const int error = transfer_all(pwrite, file_.number, bytes, offset))
    fail("cannot write", path_, error);
}

void ReplacingFile::commit() {
  const fs::path folder_name = target_.parent_path();
#ifdef F_FULLFSYNC  // On macOS, `fsync` leaves the data in the drive's own cache.
  fcntl(file_.number, F_FULLFSYNC);
#endif
  check(fsync(file_.number) == 0);
  if (temporary_.empty()) {
    const std::string source = "/proc/self/fd/" + std::to_string(file_.number);
    fs::path name = temporary_name();
    check(linkat(AT_FDCWD, source.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0);
    temporary_ = std::move(name);
  }
  check(rename(temporary_.c_str(), target_.c_str()) == 0);
  temporary_.clear();
  // The file is in place, so a folder that cannot be flushed is no failure.
  Descriptor folder;
  folder.number = open(folder_name.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder.number >= 0) fsync(folder.number);
}

}  // namespace regard
