#include <string>
#include <utility>

#include "attention/call.h"
#include "attention/program/program.h"
#include "bindings.h"

namespace regard::python {
namespace {

/// A checked call.
class BoundCall {
 public:
  BoundCall(std::string function, const Views& arrays, const nb::dict& scalars,
            const Program* program)
      : function_(std::move(function)),
        call_(Checker(function_, arrays.at("q").device()),
              {.q = arrays.at("q"),
               .k = arrays.at("k"),
               .v = arrays.at("v"),
               .q_offsets = arrays.find("q_offsets"),
               .k_offsets = arrays.find("k_offsets"),
               .w = arrays.find("w"),
               .program = program},
              to_options(arrays, scalars)) {}

  nb::tuple out_shape() const { return to_tuple(call_.out_shape()); }

  nb::tuple gradient_shapes() const {
    const Call::GradientShapes shapes = call_.gradient_shapes();
    return nb::make_tuple(to_tuple(shapes.q), to_tuple(shapes.k), to_tuple(shapes.v));
  }

  void run_forward(const Views& outputs, Executor& executor) {
    call_.set_outputs(outputs.at("out"), outputs.find("lse"), outputs.find("state"));
    interruptibly([&] { call_.forward(executor); });
    if (const Program* program = call_.problem().program) program->refuse_bad_index();
  }

  void run_tangent(BoundCall& direction, const Views& inputs, const Views& outputs,
                   Executor& executor) const {
    direction.call_.set_outputs(outputs.at("out"), outputs.at("lse"), std::nullopt);
    interruptibly(
        [&] { call_.tangent(direction.call_, inputs.at("out"), inputs.at("state"), executor); });
  }

  /// With a `direction`, `inputs` also has what `run_tangent` gave for that.
  void run_backward(const Views& inputs, const Views& gradients, Executor& executor,
                    const BoundCall* direction) const {
    Differentials differentials =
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
                             .relative_bias = gradients.find("relative_bias"),
                             .alibi_slopes = gradients.find("alibi_slopes")});
    std::optional<Direction> along;
    if (direction != nullptr) {
      along = call_.along(direction->call_, inputs.at("out_tangent"), inputs.at("lse_tangent"));
      differentials.direction = &*along;
    }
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
      .def(nb::init<std::string, const Views&, const nb::dict&, const Program*>(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg("program") = nb::none(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 5>())
      .def_prop_ro("out_shape", &BoundCall::out_shape)
      .def_prop_ro("gradient_shapes", &BoundCall::gradient_shapes)
      .def("forward", &BoundCall::run_forward)
      .def("tangent", &BoundCall::run_tangent)
      .def("backward", &BoundCall::run_backward, nb::arg(), nb::arg(), nb::arg(),
           nb::arg("direction") = nb::none());
}

}  // namespace regard::python
