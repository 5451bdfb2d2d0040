#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>

#include "bindings.h"
#include "model/architecture.h"

namespace regard::python {

void bind_model(nb::module_& module) {
  using std::int64_t;
  const nb::call_guard<nb::gil_scoped_release> unlocked;

  module.def("check_config", [](const std::filesystem::path& path) {
    model::read_architecture(Settings::read(Checker("Model.load"), path));
  });

  nb::class_<ModelInfo>(module, "ModelInfo")
      .def_ro("family", &ModelInfo::family)
      .def_ro("generates", &ModelInfo::generates)
      .def_ro("vocabulary", &ModelInfo::vocabulary)
      .def_ro("width", &ModelInfo::width)
      .def_ro("layers", &ModelInfo::layers)
      .def_ro("heads", &ModelInfo::heads)
      .def_ro("kv_heads", &ModelInfo::kv_heads)
      .def_ro("head_dim", &ModelInfo::head_dim)
      .def_ro("max_length", &ModelInfo::max_length)
      .def_ro("weight_bytes", &ModelInfo::weight_bytes);

  nb::class_<Model>(module, "Model")
      .def_static(
          "load",
          [](const std::filesystem::path& folder, std::optional<int> dtype) {
            return Model::load(folder, {dtype ? std::optional(DType(*dtype)) : std::nullopt});
          },
          nb::arg(), nb::arg().none(), unlocked)
      .def("info", &Model::info, nb::rv_policy::reference_internal)
      .def("cache_metadata", [](const Model& model) { return model.cache_options().metadata; })
      .def(
          "logits",
          [](const Model& model, const Views& arrays) {
            model.logits(to_integers(arrays.at("ids")), arrays.at("out"));
          },
          unlocked)
      .def(
          "embed",
          [](const Model& model, const Views& arrays) {
            model.embed(to_integers(arrays.at("ids")), to_integers(arrays.at("offsets")),
                        arrays.at("out"));
          },
          unlocked);

  nb::class_<Generation>(module, "Generation")
      .def(
          "__init__",
          [](Generation* generation, const Model& model, const std::vector<int64_t>& prompt,
             KVCache& cache, int64_t sequence, std::optional<int64_t> max_tokens,
             double temperature, std::optional<int64_t> top_k, double top_p,
             std::optional<std::uint64_t> seed) {
            new (generation) Generation(
                model, prompt,
                {max_tokens, temperature, top_k, top_p, seed, std::nullopt, &cache, sequence});
          },
          nb::arg("model"), nb::arg("prompt"), nb::arg("cache"), nb::arg("sequence"),
          nb::arg("max_tokens").none(), nb::arg("temperature"), nb::arg("top_k").none(),
          nb::arg("top_p"), nb::arg("seed").none(), nb::keep_alive<1, 4>())
      .def("read", &Generation::read, unlocked)
      .def("next", &Generation::next, unlocked);
}

}  // namespace regard::python
