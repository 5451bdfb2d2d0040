// The part of ONNX Runtime's C interface that an operator needs. No package on PyPI has its header.
// The interface is stable: a table of functions that only grows at its end.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <span>

#include "regard/executor.h"
#include "regard/view.h"

namespace regard::onnx {

/// The first that lets an operator use the session's threads.
constexpr std::uint32_t api_version = 17;

using Function = void (*)();
struct ApiBase {
  const Function* (*get_api)(std::uint32_t version);
};

/// Null, or an error that its receiver owns.
using Status = void*;
constexpr int float_element = 1;
constexpr int bool_element = 9;

/// `OrtCustomOp`. The runtime calls none of the functions that are left null.
struct CustomOp {
  std::uint32_t version = api_version;
  Function create_without_status = nullptr;
  const char* (*name)(const CustomOp*);
  const char* (*provider)(const CustomOp*);
  int (*input_type)(const CustomOp*, std::size_t index);
  std::size_t (*input_count)(const CustomOp*);
  int (*output_type)(const CustomOp*, std::size_t index);
  std::size_t (*output_count)(const CustomOp*);
  Function compute_without_status = nullptr;
  void (*destroy)(void* kernel);
  int (*input_is_optional)(const CustomOp*, std::size_t index);
  int (*output_is_optional)(const CustomOp*, std::size_t index);
  int (*input_memory)(const CustomOp*, std::size_t index);
  Function for_variadics[4]{};
  Status (*create)(const CustomOp*, const Function* api, const void* info, void** kernel);
  Status (*compute)(void* kernel, void* context);
  Function infer_shapes = nullptr;
  int (*first_version)(const CustomOp*);
  int (*last_version)(const CustomOp*);
};

/// Its functions throw the runtime's errors as std::runtime_error.
class Runtime {
 public:
  explicit Runtime(const Function* api) : api_(api) {}

  /// Runs `body`, and returns what it throws as a status.
  template <class Body>
  Status guarded(const Body& body) const noexcept {
    try {
      body();
      return nullptr;
    } catch (const std::exception& error) {
      return failure(error.what());
    }
  }

  /// The domain must outlive every session, so it is never released.
  void* make_domain(const char* name, std::span<const CustomOp> operators) const;
  void add_domain(void* session_options, void* domain) const;

  /// A node's attributes.
  float real(const void* info, const char* name) const;
  std::int64_t integer(const void* info, const char* name) const;
  Dims integers(const void* info, const char* name) const;

  std::optional<ConstView> input(void* context, std::size_t index, DType dtype) const;
  View output(void* context, const Dims& shape) const;
  void parallel_for(void* context, int count, void (*task)(void*, std::size_t), void* data) const;

 private:
  enum class Slot : std::uint16_t;

  template <class Result, class... Arguments>
  Result call(Slot slot, Arguments... arguments) const;
  template <class... Arguments>
  void checked(Slot slot, Arguments... arguments) const;
  Status failure(const char* message) const noexcept;

  const Function* api_;
};

/// The session's threads. The runtime does not say how many it has, so the node does.
class SessionThreads final : public Executor {
 public:
  SessionThreads(const Runtime& runtime, void* context, int count)
      : runtime_(runtime), context_(context), count_(count) {}

  int worker_count() const override { return count_; }
  void run(int workers, Job job, void* context) override;

 private:
  const Runtime& runtime_;
  void* context_;
  int count_;
};

}  // namespace regard::onnx
