#include "onnx/runtime.h"

#include <stdexcept>
#include <string>

namespace regard::onnx {

/// Places in `OrtApi`.
enum class Runtime::Slot : std::uint16_t {
  create_status = 0,
  get_error_message = 2,
  create_custom_op_domain = 26,
  custom_op_domain_add = 27,
  add_custom_op_domain = 28,
  get_tensor_mutable_data = 51,
  get_dimensions_count = 61,
  get_dimensions = 62,
  get_tensor_type_and_shape = 65,
  kernel_info_get_attribute_float = 85,
  kernel_info_get_attribute_int64 = 86,
  kernel_context_get_input_count = 88,
  kernel_context_get_input = 90,
  kernel_context_get_output = 91,
  release_status = 93,
  release_tensor_type_and_shape_info = 99,
  kernel_info_get_attribute_array_int64 = 163,
  kernel_context_parallel_for = 274,
};

template <class Result, class... Arguments>
Result Runtime::call(Slot slot, Arguments... arguments) const {
  return reinterpret_cast<Result (*)(Arguments...)>(api_[static_cast<int>(slot)])(arguments...);
}

template <class... Arguments>
void Runtime::checked(Slot slot, Arguments... arguments) const {
  auto* const status = call<Status>(slot, arguments...);
  if (status == nullptr) return;
  const std::string message = call<const char*>(Slot::get_error_message, status);
  call<void>(Slot::release_status, status);
  throw std::runtime_error(message);
}

Status Runtime::failure(const char* message) const noexcept {
  constexpr int failed = 1;
  return call<Status>(Slot::create_status, failed, message);
}

void* Runtime::make_domain(const char* name, std::span<const CustomOp> operators) const {
  void* domain = nullptr;
  checked(Slot::create_custom_op_domain, name, &domain);
  for (const CustomOp& each : operators) checked(Slot::custom_op_domain_add, domain, &each);
  return domain;
}

void Runtime::add_domain(void* session_options, void* domain) const {
  checked(Slot::add_custom_op_domain, session_options, domain);
}

float Runtime::real(const void* info, const char* name) const {
  float value = 0;
  checked(Slot::kernel_info_get_attribute_float, info, name, &value);
  return value;
}

std::int64_t Runtime::integer(const void* info, const char* name) const {
  std::int64_t value = 0;
  checked(Slot::kernel_info_get_attribute_int64, info, name, &value);
  return value;
}

Dims Runtime::integers(const void* info, const char* name) const {
  std::int64_t values[Dims::max_rank];
  std::size_t count = Dims::max_rank;
  checked(Slot::kernel_info_get_attribute_array_int64, info, name, &values[0], &count);
  return Dims(std::span(values, count));
}

std::optional<ConstView> Runtime::input(void* context, std::size_t index, DType dtype) const {
  std::size_t count = 0;
  checked(Slot::kernel_context_get_input_count, context, &count);
  void* value = nullptr;
  if (index < count) checked(Slot::kernel_context_get_input, context, index, &value);
  if (value == nullptr) return std::nullopt;
  void* data = nullptr;
  checked(Slot::get_tensor_mutable_data, value, &data);
  void* description = nullptr;
  checked(Slot::get_tensor_type_and_shape, value, &description);
  // These two cannot fail.
  std::size_t rank = 0;
  std::int64_t sizes[Dims::max_rank + 1];
  checked(Slot::get_dimensions_count, description, &rank);
  rank = std::min(rank, std::size(sizes));
  checked(Slot::get_dimensions, description, &sizes[0], rank);
  call<void>(Slot::release_tensor_type_and_shape_info, description);
  return ConstView(data, dtype, Dims(std::span(sizes, rank)));
}

View Runtime::output(void* context, const Dims& shape) const {
  void* value = nullptr;
  checked(Slot::kernel_context_get_output, context, std::size_t{0}, shape.begin(),
          static_cast<std::size_t>(shape.size()), &value);
  void* data = nullptr;
  checked(Slot::get_tensor_mutable_data, value, &data);
  return {data, DType::float32, shape};
}

void Runtime::parallel_for(void* context, int count, void (*task)(void*, std::size_t),
                           void* data) const {
  constexpr std::size_t unbatched = 0;
  checked(Slot::kernel_context_parallel_for, context, task, static_cast<std::size_t>(count),
          unbatched, data);
}

void SessionThreads::run(int workers, Job job, void* context) {
  std::pair bound(job, context);
  const auto task = [](void* data, std::size_t worker) {
    const auto& [own_job, own_context] = *static_cast<decltype(bound)*>(data);
    own_job(own_context, static_cast<int>(worker));
  };
  runtime_.parallel_for(context_, workers, task, &bound);
}

}  // namespace regard::onnx
