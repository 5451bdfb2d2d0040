#include <algorithm>
#include <sstream>

#include "base/files/safetensors.h"
#include "model/files/known_keys.h"

namespace regard::model {
namespace {

/// What follows = in the word for `key`, or nothing if the list has no such word.
std::optional<std::string_view> find_word(std::string_view list, std::string_view key) {
  while (!list.empty()) {
    const std::string_view word = list.substr(0, list.find(' '));
    list.remove_prefix(std::min(word.size() + 1, list.size()));
    const std::string_view name = word.substr(0, word.find('='));
    if (name == key || (name.starts_with('*') && key.ends_with(name.substr(1)))) {
      return word.substr(std::min(name.size() + 1, word.size()));
    }
  }
  return std::nullopt;
}

/// Calls `visit(path, key)` for each member.
void for_each_key(const Settings& settings, const std::string& within, const auto& visit) {
  for (const std::string& path : settings.members(within)) {
    if (path == within) settings.refuse_value(path, "an object");
    visit(path, std::string_view(path).substr(within.empty() ? 0 : within.size() + 1));
  }
}

}  // namespace

void refuse_keys(const Settings& settings, const KnownKeys& keys, const std::string& within,
                 const KnownKeys* first) {
  for_each_key(settings, within, [&](const std::string& path, std::string_view key) {
    const std::optional<std::string_view> allowed = find_word(keys.refused, key);
    if (!allowed || find_word(keys.harmless, key) ||
        (first != nullptr && find_word(first->honoured, key)))
      return;
    const std::string value = settings.shown(path);
    if (value.empty() || value == *allowed || value == printable(*allowed)) return;
    settings.refuse_value(path, allowed->empty() ? "none" : *allowed);
  });
}

void warn_of_keys(const Settings& settings, std::initializer_list<const KnownKeys*> lists,
                  Warnings& warnings, const std::string& within) {
  constexpr int most_named = 10;
  std::ostringstream names;
  int count = 0;
  for_each_key(settings, within, [&](const std::string& path, std::string_view key) {
    const auto knows = [&](const KnownKeys* keys) {
      return find_word(keys->honoured, key) || find_word(keys->harmless, key) ||
             find_word(keys->refused, key);
    };
    if (std::ranges::any_of(lists, knows) || ++count > most_named) return;
    names << (count > 1 ? ", " : "") << printable(path);
  });
  if (count > most_named) names << " and " << count - most_named << " more";
  if (count > 0) {
    warnings.push_back(settings.name() +
                       " has settings that Regard does not know, and ignores: " + names.str());
  }
}

}  // namespace regard::model
