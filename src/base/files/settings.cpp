#include "base/files/settings.h"

#include <cmath>

#include "base/files/json.h"
#include "base/files/safetensors.h"

namespace regard {

Settings::Settings(const Checker& check, std::string name, const std::string& text)
    : check_(check), name_(std::move(name)) {
  const Json all = parse_shallow(text, 32);
  if (!all.is_structured()) refuse("is not a JSON object or array in UTF-8");
  add("", all);
}

Settings Settings::read(const Checker& check, const std::filesystem::path& path) {
  constexpr int64_t largest = 20'000'000;
  const InputFile file(path);
  if (file.size() > largest) {
    check.refuse(quoted_path(path), " has ", file.size(), " bytes, expected at most ", largest);
  }
  std::string text(file.size(), ' ');
  file.read(0, std::as_writable_bytes(std::span(text)));
  return {check, quoted_path(path), text};
}

template <class Node>
void Settings::add(const std::string& key, const Node& value) {
  constexpr std::size_t longest_key = 256;  // Each member repeats its parents' names.
  if (value.is_boolean()) values_.emplace(key, value.template get<bool>());
  if (value.is_number()) values_.emplace(key, value.template get<double>());
  if (value.is_string()) values_.emplace(key, value.template get<std::string>());
  if (!value.is_structured()) return;
  Members members;
  for (const auto& item : value.items()) {
    std::string member = key.empty() ? item.key() : key + "/" + item.key();
    if (member.size() > longest_key) continue;
    if (item.value().is_null()) {
      nulls_.insert(std::move(member));
      continue;
    }
    add(member, item.value());
    members.push_back(std::move(member));
  }
  values_.insert_or_assign(key, std::move(members));
}

Settings Settings::within(const std::string& key) const {
  if (!has(key) || !std::holds_alternative<Members>(values_.at(key)))
    refuse_value(key, "an object");
  Settings inner(check_, name_ + ", in " + printable(key) + ",", "{}");
  const std::string prefix = key + "/";
  for (auto [path, value] : values_) {
    if (path != key && !path.starts_with(prefix)) continue;
    if (auto* members = std::get_if<Members>(&value)) {
      for (std::string& member : *members) member.erase(0, prefix.size());
    }
    inner.values_.insert_or_assign(path.substr(std::min(prefix.size(), path.size())),
                                   std::move(value));
  }
  for (const std::string& path : nulls_) {
    if (path.starts_with(prefix)) inner.nulls_.insert(path.substr(prefix.size()));
  }
  return inner;
}

std::string Settings::shown(const std::string& key) const {
  std::ostringstream shown;
  shown.precision(15);
  std::visit(
      [&]<class T>(const T& value) {
        if constexpr (std::is_same_v<T, Members>) {
          if (!value.empty()) shown << "a list or an object";
        } else if constexpr (std::is_same_v<T, std::string>) {
          shown << printable(value);
        } else {
          shown << std::boolalpha << value;
        }
      },
      values_.at(key));
  return shown.str();
}

void Settings::refuse_value(const std::string& key, std::string_view expected) const {
  if (!has(key)) refuse("has no ", printable(key), ", expected ", expected);
  const std::string value = shown(key);
  refuse("has ", printable(key), " = ", value.empty() ? "nothing" : value, ", expected ", expected);
}

std::vector<std::string> Settings::members(const std::string& key) const {
  if (!has(key)) return {};
  const Members* members = std::get_if<Members>(&values_.at(key));
  return members != nullptr ? *members : Members{key};
}

template <class T>
T Settings::get(const std::string& key, std::optional<T> absent, std::string_view expected) const {
  if (!has(key) && absent) return *absent;
  if (!has(key) || !std::holds_alternative<T>(values_.at(key))) refuse_value(key, expected);
  return std::get<T>(values_.at(key));
}

bool Settings::flag(const std::string& key, std::optional<bool> absent) const {
  return get(key, absent, "true or false");
}

std::string Settings::text(const std::string& key, std::optional<std::string> absent) const {
  return get(key, std::move(absent), "text");
}

double Settings::number(const std::string& key, std::optional<double> absent) const {
  return get(key, absent, "a number");
}

int64_t Settings::integer(const std::string& key, int64_t low, int64_t high,
                          std::optional<int64_t> absent) const {
  if (!has(key) && absent) return *absent;
  const std::string expected =
      "an integer from " + std::to_string(low) + " to " + std::to_string(high);
  const auto value = get<double>(key, {}, expected);
  if (value < static_cast<double>(low) || value > static_cast<double>(high) ||
      value != std::floor(value)) {
    refuse_value(key, expected);
  }
  return static_cast<int64_t>(value);
}

}  // namespace regard
