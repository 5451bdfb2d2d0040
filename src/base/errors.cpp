#include "base/errors.h"

#include <algorithm>

#include "base/elements.h"
#include "base/shapes.h"

namespace regard {

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '(';
  for (int axis = 0; axis < dims.size(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << (dims.size() == 1 ? ",)" : ")");
}

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  return stream << name_of(dtype);
}

void refuse_elements(DType dtype) {
  Checker("regard").refuse<WrongType>("a kernel has no case for elements of type ", dtype);
}

std::string quoted_path(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return '"' + std::string(text.begin(), text.end()) + '"';
}

void Checker::well_formed(Name name, const ConstView& view) const {
  if (!is_known(view.dtype())) {
    refuse<WrongType>(name, " has type number ", static_cast<int>(view.dtype()),
                      ", expected a DType");
  }
  if (view.device() != device_) {
    const auto place = [](int device) {
      return device == host_device ? "the host" : "device " + std::to_string(device);
    };
    refuse(name, " is on ", place(view.device()), ", expected ", place(device_),
           ", where the call runs");
  }
  if (view.strides().size() != view.rank()) {
    refuse(name, " has strides ", view.strides(), ", expected one for each axis of ", view.shape());
  }
  double elements = 1;
  double span = 0;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const auto size = static_cast<double>(view.shape()[axis]);
    if (size < 0) refuse(name, " has shape ", view.shape(), ", expected no negative size");
    elements *= size;
    if (size > 1) span += size * std::abs(static_cast<double>(view.strides()[axis]));
  }
  if (elements > 0x1p62 || span > 0x1p59) {
    refuse(name, " has shape ", view.shape(), " and strides ", view.strides(),
           ", expected an array that fits in the address space");
  }
  if (elements > 0 && view.data() == nullptr) {
    refuse(name, " has a null pointer, expected memory for shape ", view.shape());
  }
}

void Checker::floating(Name name, const ConstView& view) const {
  if (!is_floating(view.dtype())) {
    refuse<WrongType>(name, " has type ", view.dtype(),
                      ", expected float32, bfloat16, float16 or float64");
  }
}

void Checker::integer(Name name, const ConstView& view) const {
  if (view.dtype() != DType::int32 && view.dtype() != DType::int64) {
    refuse<WrongType>(name, " has type ", view.dtype(), ", expected int32 or int64");
  }
}

void Checker::type(Name name, const ConstView& view, DType expected) const {
  if (view.dtype() != expected) {
    refuse<WrongType>(name, " has type ", view.dtype(), ", expected ", expected);
  }
}

void Checker::shape(Name name, const ConstView& view, const Dims& expected) const {
  if (view.shape() != expected) refuse(name, " has shape ", view.shape(), ", expected ", expected);
}

void Checker::broadcasts(Name name, const ConstView& view, const Dims& target, Name meaning) const {
  for (int axis = -1; axis >= -view.rank(); --axis) {
    const int64_t size = view.shape()[axis];
    if (size != 1 && (-axis > target.size() || size != target[axis])) {
      refuse(name, " has shape ", view.shape(), ", expected one that broadcasts to ", meaning,
             " = ", target);
    }
  }
}

void Checker::in_range(Name name, int64_t value, int64_t low, int64_t high) const {
  if (value < low || value > high) refuse(name, " is ", value, ", expected ", low, " to ", high);
}

void Checker::between(Name name, double value, double low, double high) const {
  if (!(value >= low && value <= high))
    refuse(name, " is ", value, ", expected ", low, " to ", high);
}

void Checker::offsets(Name name, const ConstView& view, int64_t tokens) const {
  well_formed(name, view);
  integer(name, view);
  const auto* data = static_cast<const std::byte*>(view.data());
  int64_t previous = 0;
  for (int64_t index = 0; on_host() && index < view.shape()[0]; ++index) {
    const int64_t offset =
        read_integer(data + index * view.strides()[0] * size_of(view.dtype()), view.dtype());
    if (index == 0 && offset != 0) refuse(name, "[0] is ", offset, ", expected 0");
    if (offset < previous || offset > tokens) {
      refuse(name, "[", index, "] is ", offset, ", expected ", previous,
             " (the offset before it) to ", tokens, " (the number of tokens)");
    }
    previous = offset;
  }
}

void Checker::input(Name name, const ConstView& view, DType dtype, const Dims& expected) const {
  well_formed(name, view);
  type(name, view, dtype);
  shape(name, view, expected);
}

void Checker::output(Name name, const ConstView& view, DType dtype, const Dims& expected) const {
  input(name, view, dtype, expected);
  if (element_count(expected) == 0) return;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape()[axis] > 1 && view.strides()[axis] == 0) {
      refuse(name, " has strides ", view.strides(), ", expected an output with no stride of 0");
    }
  }
}

}  // namespace regard
