#include "bindings.h"
#include "recurrent/delta_call.h"

namespace regard::python {

void bind_delta_rule(nb::module_& module) {
  nb::class_<DeltaCall>(module, "DeltaCall")
      .def(
          "__init__",
          [](DeltaCall* self, const Views& arrays, std::optional<double> scale, bool normalize) {
            new (self) DeltaCall(
                {arrays.at("q"), arrays.at("k"), arrays.at("v"), arrays.at("g"), arrays.at("beta")},
                {.scale = scale,
                 .initial_state = arrays.find("initial_state"),
                 .normalize = normalize,
                 .offsets = arrays.find("offsets")});
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::keep_alive<1, 2>())
      .def_prop_ro("state_shape",
                   [](const DeltaCall& call) { return to_tuple(call.state_shape()); })
      .def("forward",
           [](const DeltaCall& call, const Views& outputs, Executor& executor) {
             const auto results = call.results(outputs.at("out"), outputs.at("final_state"));
             interruptibly([&] { delta_forward(call, results, executor); });
           })
      .def("backward",
           [](const DeltaCall& call, const Views& inputs, const Views& wanted, Executor& executor) {
             const auto gradients = call.gradients(
                 {inputs.at("d_out"), inputs.find("d_final_state")},
                 {wanted.find("q"), wanted.find("k"), wanted.find("v"), wanted.find("g"),
                  wanted.find("beta"), wanted.find("initial_state")});
             interruptibly([&] { delta_backward(call, gradients, executor); });
           });
}

}  // namespace regard::python
