// Regard's own files: safetensors with checksums, whose metadata has a format, a version, and the
// user's entries under "user.".
#pragma once

#include <charconv>

#include "base/files/safetensors.h"

namespace regard {

struct OwnFormat {
  static constexpr std::string_view user_prefix = "user.";

  std::string_view name;
  std::string_view description;
  int64_t version;
  /// The latest that can be read.
  int64_t newest = version;

  Metadata metadata(const Metadata& users) const {
    Metadata all{{"format", std::string(name)}, {"version", std::to_string(version)}};
    for (const auto& [key, value] : users) all[std::string(user_prefix) + key] = value;
    return all;
  }
};

class OwnFile : public SafetensorsReader {
 public:
  /// Refuses another format or version.
  OwnFile(const Checker& check, const std::filesystem::path& path, const OwnFormat& format)
      : SafetensorsReader(check, path) {
    const auto found = metadata().find("format");
    if (found == metadata().end() || found->second != format.name) {
      refuse("is a safetensors file, but not a Regard ", format.description);
    }
    // Before the checksums, which another version may keep in another way.
    if (const auto version = number("version"); version < 1 || version > format.newest) {
      refuse("has format version ", version, ", expected ", format.newest > 1 ? "1 to " : "",
             format.newest, version > format.newest ? ": it needs a newer Regard" : "");
    }
    require_checksums();
  }

  const std::string& text(const std::string& key) const {
    const auto found = metadata().find(key);
    if (found == metadata().end()) refuse("is damaged: its metadata has no ", key);
    return found->second;
  }

  template <class Number = int64_t>
  Number number(const std::string& key) const {
    const std::string& digits = text(key);
    Number value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc{} || end != digits.data() + digits.size() || value < 0) {
      refuse("is damaged: its ", key, " is ", printable(digits), ", expected a ",
             std::is_integral_v<Number> ? "count" : "number");
    }
    return value;
  }

  Metadata users() const {
    Metadata entries;
    for (const auto& [key, value] : metadata()) {
      if (key.starts_with(OwnFormat::user_prefix)) {
        entries[key.substr(OwnFormat::user_prefix.size())] = value;
      }
    }
    return entries;
  }
};

}  // namespace regard
