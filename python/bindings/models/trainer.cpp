#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>

#include "bindings.h"

namespace regard::python {

void bind_trainer(nb::module_& module) {
  using std::int64_t;
  const nb::call_guard<nb::gil_scoped_release> unlocked;

  nb::class_<Trainer>(module, "Trainer")
      .def(
          "__init__",
          [](Trainer* trainer, int64_t vocabulary, int64_t width, int64_t layers, int64_t heads,
             int64_t max_length, std::uint64_t seed,
             const std::map<std::string, std::string>& metadata) {
            new (trainer) Trainer({.vocabulary = vocabulary,
                                   .width = width,
                                   .layers = layers,
                                   .heads = heads,
                                   .max_length = max_length,
                                   .seed = seed,
                                   .metadata = metadata});
          },
          nb::arg("vocabulary"), nb::arg("width"), nb::arg("layers"), nb::arg("heads"),
          nb::arg("max_length"), nb::arg("seed"), nb::arg("metadata"))
      .def("metadata", [](const Trainer& trainer) { return trainer.options().metadata; })
      .def("steps", &Trainer::steps)
      .def(
          "loss",
          [](const Trainer& trainer, const Views& arrays) {
            return trainer.loss(arrays.at("batch"));
          },
          unlocked)
      .def(
          "step",
          [](Trainer& trainer, const Views& arrays, double learning_rate) {
            return trainer.step(arrays.at("batch"), learning_rate);
          },
          unlocked)
      .def("save", &Trainer::save, unlocked)
      .def("save_model", &Trainer::save_model, unlocked)
      .def_static("load", &Trainer::load, unlocked);
}

}  // namespace regard::python
