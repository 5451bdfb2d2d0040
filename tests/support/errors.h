#pragma once

#include <functional>
#include <stdexcept>
#include <string>

namespace regard::test {

/// The message of the std::invalid_argument that `call` throws.
inline std::string refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace regard::test
