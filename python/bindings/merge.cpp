#include <vector>

#include "bindings.h"

namespace regard::python {
namespace {

std::vector<ConstView> to_views(const nb::list& descriptions) {
  std::vector<ConstView> views;
  for (const nb::handle description : descriptions) views.emplace_back(to_view(description));
  return views;
}

}  // namespace

void bind_merge(nb::module_& module) {
  module.def("merge", [](const nb::list& outputs, const nb::list& lses, nb::handle out,
                         nb::handle lse, Executor& executor) {
    const std::vector<ConstView> output_views = to_views(outputs);
    const std::vector<ConstView> lse_views = to_views(lses);
    const View out_view = to_view(out);
    const View lse_view = to_view(lse);
    const nb::gil_scoped_release release;
    merge(output_views, lse_views, out_view, lse_view, {.executor = &executor});
  });
}

}  // namespace regard::python
