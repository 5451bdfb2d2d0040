#include <vector>

#include "attention/merge.h"
#include "bindings.h"

namespace regard::python {
namespace {

template <class AnyView = ConstView>
std::vector<AnyView> to_views(nb::handle descriptions) {
  std::vector<AnyView> views;
  for (const nb::handle description : descriptions) views.emplace_back(to_view(description));
  return views;
}

}  // namespace

void bind_merge(nb::module_& module) {
  module.def("merge", [](const nb::list& lists, Executor& executor) {
    const auto outputs = to_views(lists[0]);
    const auto lses = to_views(lists[1]);
    const auto results = to_views<View>(lists[2]);
    const nb::gil_scoped_release release;
    merge(outputs, lses, results.at(0), results.at(1), {.executor = &executor});
  });
  module.def("merge_backward", [](const nb::list& lists, Executor& executor) {
    const auto outputs = to_views(lists[0]);
    const auto lses = to_views(lists[1]);
    const auto upstream = to_views(lists[2]);
    const auto d_outputs = to_views<View>(lists[3]);
    const auto d_lses = to_views<View>(lists[4]);
    const nb::gil_scoped_release release;
    merge_backward(outputs, lses,
                   {.d_out = upstream.at(0),
                    .d_lse = upstream.at(1),
                    .d_outputs = d_outputs,
                    .d_lses = d_lses},
                   executor);
  });
}

}  // namespace regard::python
