// Hooks get copies, and change a pass by returning a new array.
#include "model/probe.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>

#include "bindings.h"

namespace regard::python {
namespace {

/// Of float32.
nb::object copied_array(const ConstView& view) {
  const std::vector<std::size_t> shape(view.shape().begin(), view.shape().end());
  return nb::ndarray<nb::numpy, const float>(view.data(), shape.size(), shape.data(), nb::handle(),
                                             view.strides().begin())
      .cast(nb::rv_policy::copy);
}

/// `rows` has contiguous rows along its first axis.
void replace_rows(const View& rows, nb::handle given) {
  if (given.is_none()) return;
  const auto values = nb::cast<nb::ndarray<const float, nb::c_contig>>(given);
  const int64_t size = element_count(rows.shape());
  Checker("inspect").in_range("a hook's result's size", static_cast<int64_t>(values.size()), size,
                              size);
  for (int64_t row = 0, width = size / rows.shape()[0]; row < rows.shape()[0]; ++row) {
    std::copy_n(values.data() + row * width, width,
                static_cast<float*>(rows.data()) + row * rows.strides()[0]);
  }
}

std::function<void(const layers::Watch::Heads&)> heads_hook(nb::handle hook) {
  if (hook.is_none()) return {};
  return [hook](const layers::Watch::Heads& heads) {
    const nb::gil_scoped_acquire held;
    const AttentionOptions& given = heads.options;
    nb::dict options;
    options["scale"] = given.scale;
    options["causal"] = given.causal;
    options["window"] = nb::make_tuple(given.window.left, given.window.right);
    if (given.relative_bias) options["relative_bias"] = copied_array(*given.relative_bias);
    replace_rows(heads.out, hook(heads.layer, copied_array(heads.q), copied_array(heads.k),
                                 copied_array(heads.v), copied_array(heads.out), options));
  };
}

float* floats_of(const Views& arrays) {
  return static_cast<float*>(arrays.at("out").data());
}

void probe_logits(const Model& model, const Views& arrays, nb::handle heads, nb::handle states,
                  int64_t first_layer, bool whole) {
  const layers::Watch watch{.heads = heads_hook(heads),
                            .states =
                                [states](int64_t layer, const layers::Matrix& x) {
                                  const nb::gil_scoped_acquire held;
                                  replace_rows(x.heads(1), states(layer, copied_array(x.heads(1))));
                                },
                            .first_layer = first_layer};
  Checker("inspect").in_range("the first layer", first_layer, 0, model.info().layers - 1);
  interruptibly([&] {
    model::Probe::last_logits(model, to_integers(arrays.at("ids")),
                              to_integers(arrays.at("offsets")), watch, whole, floats_of(arrays));
  });
}

}  // namespace

void bind_probe(nb::module_& module) {
  using model::Probe;
  module.def("probe_embedding", [](const Model& model, const Views& arrays, nb::handle heads) {
    const layers::Watch watch{.heads = heads_hook(heads)};
    interruptibly(
        [&] { Probe::embed(model, to_integers(arrays.at("ids")), watch, floats_of(arrays)); });
  });
  module.def("probe_loss", [](const Model& model, const Views& arrays, nb::handle heads) {
    const layers::Watch watch{.heads = heads_hook(heads)};
    return interruptibly([&] { return Probe::loss(model, to_integers(arrays.at("ids")), watch); });
  });
  module.def("probe_logits", probe_logits);
  module.def("probe_shares", [](const Model& model, const Views& arrays,
                                const std::map<int64_t, float>& factors) {
    return interruptibly([&] {
      return Probe::attribute(model, to_integers(arrays.at("ids")), factors, floats_of(arrays));
    });
  });
  module.def("probe_target", [](const Model& model, const Views& arrays, nb::handle heads) {
    const layers::Watch watch{.cross_heads = heads_hook(heads)};
    interruptibly([&] {
      Probe::read_target(model, to_integers(arrays.at("ids")), to_integers(arrays.at("target")),
                         watch);
    });
  });
  module.def(
      "stream_losses",
      [](const Model& model, const std::vector<int64_t>& ids, KVCache& cache,
         std::optional<int64_t> window, double tolerance, SkipReport& report) {
        return model::Probe::stream_losses(
            model, ids,
            {.cache = &cache, .window = window, .tolerance = tolerance, .report = &report});
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace regard::python
