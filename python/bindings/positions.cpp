#include "bindings.h"

namespace regard::python {

void bind_positions(nb::module_& module) {
  module.def(
      "rope",
      [](const nb::dict& arrays, double base, bool interleaved, std::optional<std::int64_t> dims,
         bool inverse, Executor& executor) {
        const View x = to_view(arrays["x"]);
        const View positions = to_view(arrays["positions"]);
        const View out = to_view(arrays["out"]);
        const RopeOptions options{.base = base,
                                  .interleaved = interleaved,
                                  .dims = dims,
                                  .cos = find_view(arrays, "cos"),
                                  .sin = find_view(arrays, "sin"),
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
