#include <string>
#include <utility>

#include "attention/call.h"
#include "bindings.h"

namespace regard::python {
namespace {

/// A checked call.
class BoundCall {
 public:
  BoundCall(std::string function, const Views& arrays, const nb::dict& scalars)
      : function_(std::move(function)),
        call_(Checker(function_, arrays.at("q").device()),
              {.q = arrays.at("q"),
               .k = arrays.at("k"),
               .v = arrays.at("v"),
               .q_offsets = arrays.find("q_offsets"),
               .k_offsets = arrays.find("k_offsets"),
               .w = arrays.find("w")},
              to_options(arrays, scalars)) {}

  nb::tuple out_shape() const { return to_tuple(call_.out_shape()); }

  nb::tuple gradient_shapes() const {
    const Call::GradientShapes shapes = call_.gradient_shapes();
    return nb::make_tuple(to_tuple(shapes.q), to_tuple(shapes.k), to_tuple(shapes.v));
  }

  void run_forward(const Views& outputs, Executor& executor) {
    call_.set_outputs(outputs.at("out"), outputs.find("lse"), outputs.find("state"));
    interruptibly([&] { call_.forward(executor); });
  }

  void run_backward(const Views& inputs, const Views& gradients, Executor& executor) const {
    const Differentials differentials =
        call_.differentials({.out = inputs.at("out"),
                             .state = inputs.at("state"),
                             .d_out = inputs.at("d_out"),
                             .d_lse = inputs.find("d_lse")},
                            {.q = gradients.find("q"),
                             .k = gradients.find("k"),
                             .v = gradients.find("v"),
                             .bias = gradients.find("bias"),
                             .sinks = gradients.find("sinks"),
                             .w = gradients.find("w"),
                             .relative_bias = gradients.find("relative_bias")});
    interruptibly([&] { call_.backward(differentials, executor); });
  }

 private:
  std::string function_;
  Call call_;
};

}  // namespace

void bind_attention(nb::module_& module) {
  module.attr("max_head_dim") = max_head_dim;
  nb::list names;
  for_each_option(
      [&](const auto& option) { names.append(nb::str(option.name.data(), option.name.size())); });
  module.attr("option_names") = nb::tuple(names);
  nb::class_<SkipReport>(module, "SkipReport")
      .def(nb::init<>())
      .def_ro("tiles", &SkipReport::tiles)
      .def_ro("skipped", &SkipReport::skipped)
      .def_ro("bound", &SkipReport::bound);
  nb::class_<BoundCall>(module, "Call")
      .def(nb::init<std::string, const Views&, const nb::dict&>(), nb::keep_alive<1, 3>())
      .def_prop_ro("out_shape", &BoundCall::out_shape)
      .def_prop_ro("gradient_shapes", &BoundCall::gradient_shapes)
      .def("forward", &BoundCall::run_forward)
      .def("backward", &BoundCall::run_backward);
}

}  // namespace regard::python
