// No setting in a model's files is ignored in silence. Each key that Transformers or
// sentence-transformers reads is listed as honoured, harmless or refused, and any other gets a
// warning. The tests compare the lists with the installed libraries.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/files/settings.h"

namespace regard::model {

/// Each list is of words between spaces. A word that begins with * stands for that ending.
struct KnownKeys {
  std::string_view name;
  /// Our code reads it, and follows or refuses each value.
  std::string_view honoured{};
  /// No value changes a result.
  std::string_view harmless{};
  /// Any value is an error, but for null, an empty list, and what follows = in the word.
  std::string_view refused{};
};

extern const KnownKeys config_keys;  // What every family's config.json may have.
extern const KnownKeys rotary_keys;
extern const KnownKeys generation_keys;
extern const KnownKeys module_keys;
extern const KnownKeys pooling_keys;
extern const KnownKeys dense_keys;
extern const KnownKeys normalize_keys;
extern const KnownKeys sentence_model_keys;

/// Those, and the lists for files that only Python reads.
std::span<const KnownKeys* const> all_known_keys();

using Warnings = std::vector<std::string>;

/// Throws for a refused member of the object `within`, or of the whole file, unless `first`
/// honours it.
void refuse_keys(const Settings& settings, const KnownKeys& keys, const std::string& within = "",
                 const KnownKeys* first = nullptr);

/// Adds a warning if that object has members that none of the lists has.
void warn_of_keys(const Settings& settings, std::initializer_list<const KnownKeys*> lists,
                  Warnings& warnings, const std::string& within = "");

inline void review_keys(const Settings& settings, const KnownKeys& keys, Warnings& warnings,
                        const std::string& within = "") {
  refuse_keys(settings, keys, within);
  warn_of_keys(settings, {&keys}, warnings, within);
}

}  // namespace regard::model
