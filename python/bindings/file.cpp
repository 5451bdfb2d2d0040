#include <nanobind/stl/filesystem.h>

#include "base/os/file.h"
#include "bindings.h"

namespace regard::python {

void bind_file(nb::module_& module) {
  nb::class_<ReplacingFile>(module, "ReplacingFile")
      .def(nb::init<std::filesystem::path>())
      .def("write",
           [](ReplacingFile& file, std::int64_t offset, const nb::bytes& data) {
             file.write(offset, std::as_bytes(std::span(data.c_str(), data.size())));
           })
      .def("commit", &ReplacingFile::commit);
}

}  // namespace regard::python
