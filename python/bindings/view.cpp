#include "base/elements.h"
#include "base/os/system.h"
#include "bindings.h"

namespace regard::python {
namespace {

Dims to_dims(nb::handle sequence) {
  const auto tuple = nb::cast<nb::tuple>(sequence);
  std::int64_t values[Dims::max_rank];
  if (tuple.size() > Dims::max_rank) throw nb::value_error("too many axes");
  for (std::size_t axis = 0; axis < tuple.size(); ++axis) {
    values[axis] = nb::cast<std::int64_t>(tuple[axis]);
  }
  return Dims(std::span(values, tuple.size()));
}

}  // namespace

View to_view(nb::handle description) {
  const auto fields = nb::cast<nb::tuple>(description);
  return View(PyLong_AsVoidPtr(fields[0].ptr()), static_cast<DType>(nb::cast<int>(fields[1])),
              to_dims(fields[2]), to_dims(fields[3]))
      .on(nb::cast<int>(fields[4]));
}

Views::Views(nb::handle describe, nb::handle function, const nb::dict& arrays) {
  entries_.reserve(arrays.size());
  for (const auto [name, array] : arrays) {
    if (array.is_none()) continue;
    const std::optional<View> plain = plain_tensor_view(array);
    nb::object owner = plain ? nb::borrow(array) : describe(function, name, array);
    const View view = plain ? *plain : to_view(owner);
    entries_.push_back({nb::cast<std::string>(name), view, std::move(owner)});
  }
}

std::optional<View> Views::find(std::string_view name) const {
  for (const Entry& entry : entries_) {
    if (entry.name == name) return entry.view;
  }
  return std::nullopt;
}

nb::tuple to_tuple(const Dims& dims) {
  nb::list sizes;
  for (const std::int64_t size : dims) sizes.append(size);
  return nb::tuple(sizes);
}

std::span<const std::int64_t> to_integers(const std::optional<View>& view) {
  if (!view) return {};
  return {static_cast<const std::int64_t*>(view->data()),
          static_cast<std::size_t>(view->shape()[0])};
}

void bind_view(nb::module_& module) {
  nb::list names;
  for (const DTypeInfo& info : dtype_table) {
    names.append(nb::str(info.name.data(), info.name.size()));
  }
  module.attr("dtype_names") = nb::tuple(names);
  module.def("advise_huge_pages", [](nb::handle address, std::size_t bytes) {
    advise_huge_pages(PyLong_AsVoidPtr(address.ptr()), bytes);
  });
  nb::class_<Views>(module, "Views")
      .def(nb::init<nb::handle, nb::handle, const nb::dict&>())
      .def("dtype", [](const Views& views, std::string_view name) {
        return static_cast<int>(views.at(name).dtype());
      });
  module.attr("host_device") = host_device;
  module.attr("max_rank") = Dims::max_rank;
}

}  // namespace regard::python
