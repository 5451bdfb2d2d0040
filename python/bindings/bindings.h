// The private module regard._core. The Python package checks Python types and allocates outputs;
// every other check is the library's.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "regard/regard.h"

namespace regard::python {

namespace nb = nanobind;

/// From (address, dtype number, shape, strides, owner), as `regard._arrays.describe` makes it.
View to_view(nb::handle description);
/// The same for an entry that may be absent.
std::optional<View> find_view(const nb::dict& descriptions, const char* name);
nb::tuple to_tuple(const Dims& dims);

void bind_view(nb::module_& module);
void bind_executor(nb::module_& module);
void bind_cpu(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_merge(nb::module_& module);
void bind_positions(nb::module_& module);

}  // namespace regard::python
