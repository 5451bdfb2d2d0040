// Checks of arguments, with errors that name the function, the argument, what it was and what was
// expected.
#pragma once

#include <cstdint>
#include <filesystem>
#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "regard/view.h"

namespace regard {

/// An argument of the wrong element type. Python sees it as a TypeError.
class WrongType : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

std::ostream& operator<<(std::ostream& stream, const Dims& dims);
std::ostream& operator<<(std::ostream& stream, DType dtype);

/// In quotes and in UTF-8, whatever the system's own encoding is.
std::string quoted_path(const std::filesystem::path& path);

class Checker {
 public:
  using Name = std::string_view;

  /// `device` is where all views must be.
  explicit Checker(Name function, int device = host_device)
      : function_(function), device_(device) {}

  int device() const { return device_; }
  /// Whether the views' elements can be read.
  bool on_host() const { return device_ == host_device; }

  template <class Error = std::invalid_argument, class... Parts>
  [[noreturn, gnu::cold]] void refuse(const Parts&... parts) const {
    std::ostringstream message;
    ((message << function_ << ": ") << ... << parts);
    throw Error(message.str());
  }

  /// Refuses a view that cannot describe real memory. Every other check assumes this one.
  void well_formed(Name name, const ConstView& view) const;

  void floating(Name name, const ConstView& view) const;
  void integer(Name name, const ConstView& view) const;
  void type(Name name, const ConstView& view, DType expected) const;
  void shape(Name name, const ConstView& view, const Dims& expected) const;
  void broadcasts(Name name, const ConstView& view, const Dims& target, Name meaning) const;
  void in_range(Name name, std::int64_t value, std::int64_t low, std::int64_t high) const;
  /// Both ends are included, and NaN is refused.
  void between(Name name, double value, double low, double high) const;

  /// Integers along one axis that start at 0, never fall, and end within `tokens`.
  void offsets(Name name, const ConstView& view, std::int64_t tokens) const;

  /// A well-formed view of exactly this type and shape.
  void input(Name name, const ConstView& view, DType dtype, const Dims& expected) const;
  /// An `input` in which no axis repeats one element.
  void output(Name name, const ConstView& view, DType dtype, const Dims& expected) const;

 private:
  Name function_;
  int device_;
};

}  // namespace regard
