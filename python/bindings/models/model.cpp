#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>

#include "bindings.h"
#include "model/families/architecture.h"

namespace regard::python {

void bind_model(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;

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
      .def_ro("weight_bytes", &ModelInfo::weight_bytes)
      .def_ro("embedding_width", &ModelInfo::embedding_width)
      .def_ro("quantization", &ModelInfo::quantization)
      .def_ro("whole_embedding_width", &ModelInfo::whole_embedding_width)
      .def_ro("stop_tokens", &ModelInfo::stop_tokens)
      .def_ro("labels", &ModelInfo::labels)
      .def_ro("has_encoder", &ModelInfo::has_encoder)
      .def_prop_ro("warnings", [](const ModelInfo& info) { return to_texts(info.warnings); });

  nb::class_<Model>(module, "Model")
      .def_static(
          "load",
          [](const std::filesystem::path& folder, std::optional<int> dtype, int quantize) {
            return Model::load(folder,
                               {.dtype = dtype ? std::optional(DType(*dtype)) : std::nullopt,
                                .quantize = Quantize(quantize)});
          },
          nb::arg(), nb::arg().none(), nb::arg(), unlocked)
      .def("info", &Model::info, nb::rv_policy::reference_internal)
      .def("cache_metadata", [](const Model& model) { return model.cache_options().metadata; })
      .def("cache_windows", [](const Model& model) { return model.cache_options().windows; })
      .def("logits",
           [](const Model& model, const Views& arrays) {
             interruptibly([&] {
               model.logits(to_integers(arrays.at("ids")), arrays.at("out"),
                            {.source = to_integers(arrays.find("source"))});
             });
           })
      .def(
          "embed",
          [](const Model& model, const Views& arrays, std::int64_t prompt_tokens) {
            interruptibly([&] {
              model.embed(to_integers(arrays.at("ids")), to_integers(arrays.at("offsets")),
                          arrays.at("out"), {.prompt_tokens = prompt_tokens});
            });
          },
          nb::arg(), nb::arg() = 0)
      .def("classify", [](const Model& model, const Views& arrays) {
        interruptibly([&] {
          model.classify(to_integers(arrays.at("ids")), to_integers(arrays.at("offsets")),
                         arrays.at("out"), {.token_types = to_integers(arrays.find("types"))});
        });
      });
}

}  // namespace regard::python
