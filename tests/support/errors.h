#pragma once

#include <functional>
#include <stdexcept>
#include <string>

namespace regard::test {

/// The message of the error that `call` throws.
template <class Error = std::invalid_argument>
std::string refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace regard::test
