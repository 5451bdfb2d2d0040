// What crosses between C and C++: structs of any release's size, views, executors and errors.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>

#include "base/errors.h"
#include "base/limits.h"
#include "regard/c.h"
#include "regard/kv_cache.h"

struct regard_cache {  // NOLINT(readability-identifier-naming)
  regard::KVCache cache;
};

namespace regard::c {

/// Call it in a handler. It keeps the message for `regard_last_error`.
regard_status current_status() noexcept;

/// Checks and converts the arguments of one function.
class Reader : public Checker {
 public:
  using Checker::Checker;

  template <class T>
  T& required(Name name, T* pointer) const {
    if (pointer == nullptr) refuse(name, " is NULL, expected a pointer");
    return *pointer;
  }

  /// A struct of a later release is taken if it leaves the fields that are unknown here at 0.
  template <class Struct>
  Struct whole(Name name, const Struct* given) const {
    if (given == nullptr) return {};
    check_size(name, given->size, sizeof(Struct));
    const auto unknown =
        std::span(reinterpret_cast<const char*>(given), given->size).subspan(sizeof(Struct));
    if (std::ranges::count(unknown, 0) != std::ssize(unknown))
      refuse(name, " sets a field that this release does not know, expected 0 after byte ",
             sizeof(Struct));
    return *given;
  }

  /// Every struct still has the size of its first release. One that grows must take that size too.
  void check_size(Name name, std::size_t size, std::size_t known) const {
    constexpr std::size_t largest = 4096;
    if (size < known || size > largest)
      refuse(name, "->size is ", size, ", expected its sizeof, ", known);
  }

  std::span<const int64_t> integers(Name name, const int64_t* values, std::size_t count) const {
    if (count > max_length) refuse(name, " has ", count, " entries, expected at most ", max_length);
    return {count == 0 ? values : &required(name, values), count};
  }

  DType dtype(Name name, int64_t number) const;
  View view(Name name, const regard_view* given) const;
  std::optional<View> optional_view(Name name, const regard_view* given) const {
    return given == nullptr ? std::nullopt : std::optional(view(name, given));
  }
  std::filesystem::path path(const char* given) const;
};

/// Runs `body(reader)`, and turns what it throws into a status.
template <class Body>
regard_status guarded(const char* function, const Body& body) noexcept {
  try {
    body(Reader(function));
    return REGARD_OK;
  } catch (...) {
    return current_status();
  }
}

template <class T>
std::optional<T> pointed_to(const T* value) {
  return value == nullptr ? std::nullopt : std::optional(*value);
}

template <class T>
std::optional<T> unless_zero(T value) {
  return value == 0 ? std::nullopt : std::optional(value);
}

class GivenExecutor final : public Executor {
 public:
  GivenExecutor(const Reader& read, const regard_executor* given);

  /// As options take it.
  Executor* get();
  int worker_count() const override { return static_cast<int>(given_.workers); }
  void run(int workers, Job job, void* context) override {
    given_.run(given_.pool, workers, job, context);
  }

 private:
  regard_executor given_;
};

/// A cache of these sizes, which takes its type, its page size and its limit from `given`.
regard_cache* new_cache(const Reader& read, const regard_cache_options& given,
                        KVCacheOptions sizes);

/// The options of one call of attention.
struct GivenOptions {
  GivenOptions(const Reader& read, const regard_attention_options* pointer);
  GivenOptions(const GivenOptions&) = delete;
  GivenOptions& operator=(const GivenOptions&) = delete;

  /// For keys in pages.
  void refuse_k_offsets(const Reader& read) const {
    if (k_offsets) read.refuse("k_offsets is given, expected none for keys in pages");
  }

  regard_attention_options given;
  GivenExecutor executor;
  std::optional<View> q_offsets;
  std::optional<View> k_offsets;
  AttentionOptions options;
};

}  // namespace regard::c
