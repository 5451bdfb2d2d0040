// A JSON file of settings, with errors that name the file and the setting.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "base/errors.h"
#include "base/shapes.h"

namespace regard {

/// A key is a path such as "rope_scaling/factor" or "architectures/0". Null counts as absent.
/// A setting that is asked for without a default must be there.
class Settings {
 public:
  /// `name` stands for the text in messages.
  Settings(const Checker& check, std::string name, const std::string& text);
  static Settings read(const Checker& check, const std::filesystem::path& path);

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    check_.refuse(name_, " ", parts...);
  }
  /// Refuses the setting's value, and shows it.
  [[noreturn]] void refuse_value(const std::string& key, std::string_view expected) const;

  /// As messages show a value. An empty list or object shows as nothing.
  std::string shown(const std::string& key) const;
  const std::string& name() const { return name_; }

  bool has(const std::string& key) const { return values_.contains(key); }
  bool is_text(const std::string& key) const {
    return has(key) && std::holds_alternative<std::string>(values_.at(key));
  }
  /// For the few settings where null and absence differ.
  bool is_null(const std::string& key) const { return nulls_.contains(key); }
  /// The object at `key`, as settings of its own.
  Settings within(const std::string& key) const;
  /// The keys of an array's elements or an object's members, or else the key itself if it is there.
  std::vector<std::string> members(const std::string& key) const;

  bool flag(const std::string& key, std::optional<bool> absent = {}) const;
  std::string text(const std::string& key, std::optional<std::string> absent = {}) const;
  double number(const std::string& key, std::optional<double> absent = {}) const;
  int64_t integer(const std::string& key, int64_t low, int64_t high,
                  std::optional<int64_t> absent = {}) const;

 private:
  using Members = std::vector<std::string>;
  using Value = std::variant<bool, double, std::string, Members>;

  template <class T>
  T get(const std::string& key, std::optional<T> absent, std::string_view expected) const;
  template <class Node>
  void add(const std::string& key, const Node& value);

  Checker check_;
  std::string name_;
  std::map<std::string, Value> values_;
  std::set<std::string> nulls_;
};

}  // namespace regard
