#include "bindings.h"

namespace regard::python {

void bind_positions(nb::module_& module) {
  module.def(
      "rope",
      [](const Views& arrays, double base, bool interleaved, std::optional<std::int64_t> dims,
         bool inverse, Executor& executor) {
        const View x = arrays.at("x");
        const View positions = arrays.at("positions");
        const View out = arrays.at("out");
        const RopeOptions options{.base = base,
                                  .interleaved = interleaved,
                                  .dims = dims,
                                  .cos = arrays.find("cos"),
                                  .sin = arrays.find("sin"),
                                  .inverse = inverse,
                                  .executor = &executor};
        const nb::gil_scoped_release release;
        rope(x, positions, out, options);
      },
      nb::arg("arrays"), nb::arg("base"), nb::arg("interleaved"), nb::arg("dims").none(),
      nb::arg("inverse"), nb::arg("executor"));
  module.def("alibi_slopes", [](nb::handle out) { alibi_slopes(to_view(out)); });
  module.def("sinusoidal", [](nb::handle out) { sinusoidal(to_view(out)); });
}

}  // namespace regard::python
