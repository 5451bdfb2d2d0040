#pragma once

#include <nlohmann/json.hpp>

namespace regard {

using Json = nlohmann::json;

/// Parses JSON whose objects and arrays lie at most `deepest` deep, to bound time and stack.
/// Otherwise, or if it is not JSON, the result is neither an object nor an array.
inline Json parse_shallow(const std::string& text, int deepest) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') in_string = !in_string;
    if (letter == '\\') ++at;
    if (!in_string) {
      depth += int{letter == '{' || letter == '['} - int{letter == '}' || letter == ']'};
    }
    if (depth > deepest || letter == '\0') return {};
  }
  return Json::parse(text, nullptr, false);
}

}  // namespace regard
