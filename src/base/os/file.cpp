#include "base/os/file.h"

#include <random>
#include <string>

namespace regard {

std::filesystem::path ReplacingFile::follow_links(const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  if (path.empty()) refuse_file("cannot write", path, std::errc::no_such_file_or_directory);
  fs::path target = fs::weakly_canonical(fs::absolute(path));
  for (int links = 0; fs::is_symlink(target); ++links) {  // To a file that does not exist yet.
    if (links == 40) refuse_file("cannot write", path, std::errc::too_many_symbolic_link_levels);
    target = fs::weakly_canonical(target.parent_path() / fs::read_symlink(target));
  }
  return target;
}

std::filesystem::path ReplacingFile::temporary_name() const {
  std::random_device random;
  return target_.parent_path() /
         (".regard-" + std::to_string(random()) + std::to_string(random()) + ".tmp");
}

}  // namespace regard
