// Torch tensors through DLPack's C exchange interface, which gives their layout in a tenth of the
// time that their Python attributes take.
#include <nanobind/ndarray.h>

#include <algorithm>

#include "base/elements.h"
#include "bindings.h"

namespace regard::python {
namespace {

/// The start of DLPack's table of functions, in major version 1.
struct Exchange {
  std::uint32_t major;
  std::uint32_t minor;
  const void* older;
  const void* owning_functions[3];
  int (*borrow)(void* object, nb::dlpack::dltensor* tensor);
};

/// A getter of PyTorch's stable C interface. Its handle points to an at::Tensor, which is just the
/// pointer that `_cdata` gives.
using Getter = std::int32_t (*)(void** tensor, std::int64_t* result);

struct Registered {
  nb::handle type;
  nb::handle is_neg;
  nb::handle cdata;
  Getter storage_bytes = nullptr;
  Getter storage_offset = nullptr;
  const Exchange* exchange = nullptr;
};
Registered registered;

std::optional<DType> to_dtype(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  constexpr Code codes[] = {Code::Float, Code::Bfloat, Code::Float, Code::Float,
                            Code::Bool,  Code::Int,    Code::Int,   Code::Int};
  static_assert(std::size(codes) == std::size(dtype_table));
  for (std::size_t number = 0; number < std::size(codes); ++number) {
    if (dtype.code == static_cast<int>(codes[number]) &&
        dtype.bits == 8 * dtype_table[number].size && dtype.lanes == 1) {
      return static_cast<DType>(number);
    }
  }
  return std::nullopt;
}

/// A storage can be resized under its views, as sharded training does.
bool fits_its_storage(nb::handle array, const nb::dlpack::dltensor& tensor) {
  void* handle = PyLong_AsVoidPtr(nb::getattr(array, registered.cdata).ptr());
  std::int64_t bytes = 0;
  std::int64_t last = 0;
  if (registered.storage_bytes(&handle, &bytes) != 0 ||
      registered.storage_offset(&handle, &last) != 0)
    return false;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] == 0) return true;
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return (last + 1) * (tensor.dtype.bits / 8) <= bytes;
}

}  // namespace

std::optional<View> plain_tensor_view(nb::handle array, bool is_new) {
  if (registered.exchange == nullptr || !array.type().is(registered.type)) return std::nullopt;
  if (!is_new && registered.is_neg(array).ptr() != Py_False)
    return std::nullopt;  // DLPack would lose the sign.
  nb::dlpack::dltensor tensor;
  if (registered.exchange->borrow(array.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = to_dtype(tensor.dtype);
  if (!dtype || tensor.device.device_type != nb::device::cpu::value ||
      tensor.ndim > Dims::max_rank || tensor.strides == nullptr ||
      !(is_new || fits_its_storage(array, tensor))) {
    return std::nullopt;
  }
  return View(static_cast<std::byte*>(tensor.data) + tensor.byte_offset, *dtype,
              Dims(std::span(tensor.shape, tensor.ndim)),
              Dims(std::span(tensor.strides, tensor.ndim)));
}

void bind_exchange(nb::module_& module) {
  module.def("register_tensor_type", [](nb::handle type, nb::handle storage_bytes,
                                        nb::handle storage_offset) {
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    constexpr const char* name = "dlpack_exchange_api";
    if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return false;
    const auto* exchange = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), name));
    if (exchange->major != 1 || exchange->borrow == nullptr) return false;
    registered = {
        .type = type.inc_ref(),
        .is_neg = nb::getattr(type, "is_neg").release(),
        .cdata = PyUnicode_InternFromString("_cdata"),
        .storage_bytes = reinterpret_cast<Getter>(PyLong_AsVoidPtr(storage_bytes.ptr())),
        .storage_offset = reinterpret_cast<Getter>(PyLong_AsVoidPtr(storage_offset.ptr())),
        .exchange = exchange};
    return true;
  });
}

}  // namespace regard::python
