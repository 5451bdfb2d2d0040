#include "bindings.h"
#include "cpu/probes.h"

namespace regard::python {

void bind_cpu(nb::module_& module) {
  module.def("cpu_info", [] {
    const CpuInfo info = cpu_info();
    return nb::make_tuple(info.name, info.isa, info.available, info.threads);
  });

  module.def("exercise", [](int dtype, std::int64_t rounds, Executor& executor) {
    return cpu::exercise(static_cast<DType>(dtype), rounds, executor);
  });
  module.def("read_through", [](nb::handle buffer, Executor& executor) {
    const View view = to_view(buffer);
    return cpu::read_through(
        {static_cast<const float*>(view.data()), static_cast<std::size_t>(view.shape()[0])},
        executor);
  });
}

}  // namespace regard::python
