#include <string>
#include <utility>

#include "attention/backward.h"
#include "attention/call.h"
#include "attention/forward.h"
#include "bindings.h"

namespace regard::python {
namespace {

/// A checked call, which holds on to the arrays that it points into.
class BoundCall {
 public:
  /// `arrays` and `options` are dictionaries by argument name. What was not given is left out.
  BoundCall(std::string function, nb::dict arrays, const nb::dict& options)
      : function_(std::move(function)), arrays_(std::move(arrays)), call_(make_call(options)) {}

  nb::tuple out_shape() const { return to_tuple(call_.out_shape()); }

  nb::tuple gradient_shapes() const {
    const Call::GradientShapes shapes = call_.gradient_shapes();
    return nb::make_tuple(to_tuple(shapes.q), to_tuple(shapes.k), to_tuple(shapes.v));
  }

  void run_forward(const nb::dict& outputs, Executor& executor) {
    call_.set_outputs(to_view(outputs["out"]), find_view(outputs, "lse"),
                      find_view(outputs, "state"));
    const nb::gil_scoped_release release;
    forward(call_.problem(), executor);
  }

  void run_backward(const nb::dict& inputs, const nb::dict& gradients, Executor& executor) const {
    const Differentials differentials = call_.differentials({.out = to_view(inputs["out"]),
                                                             .state = to_view(inputs["state"]),
                                                             .d_out = to_view(inputs["d_out"]),
                                                             .d_lse = find_view(inputs, "d_lse")},
                                                            {.q = find_view(gradients, "q"),
                                                             .k = find_view(gradients, "k"),
                                                             .v = find_view(gradients, "v"),
                                                             .bias = find_view(gradients, "bias"),
                                                             .sinks = find_view(gradients, "sinks"),
                                                             .w = find_view(gradients, "w")});
    const nb::gil_scoped_release release;
    backward(call_.problem(), differentials, executor);
  }

 private:
  std::optional<ConstView> array(const char* name) const { return find_view(arrays_, name); }

  Call make_call(const nb::dict& scalars) const {
    const auto scalar = [&]<class T>(const char* name, T /*type*/) {
      return nb::cast<std::optional<T>>(scalars.get(name, nb::none()));
    };
    AttentionOptions options{
        .scale = scalar("scale", double{}),
        .causal = scalar("causal", bool{}).value_or(false),
        .window = {.left = scalar("left", int64_t{}), .right = scalar("right", int64_t{})},
        .key_lengths = array("key_lengths"),
        .mask = array("mask"),
        .bias = array("bias"),
        .softcap = scalar("softcap", double{}),
        .alibi_slopes = array("alibi_slopes"),
        .sinks = array("sinks"),
        .dropout = scalar("dropout", double{}).value_or(0),
        .seed = scalar("seed", std::uint64_t{})};
    if (const auto offset = scalar("query_offset", int64_t{})) options.query_offset = *offset;
    if (const auto offsets = array("query_offset")) options.query_offset = *offsets;

    Arguments arguments{.q = to_view(arrays_["q"]),
                        .k = to_view(arrays_["k"]),
                        .v = to_view(arrays_["v"]),
                        .w = array("w")};
    if (const auto q_offsets = array("q_offsets")) {
      arguments.offsets = {.queries = *q_offsets, .keys = to_view(arrays_["k_offsets"])};
    }
    return {Checker(function_), arguments, options};
  }

  std::string function_;
  nb::dict arrays_;
  Call call_;
};

}  // namespace

void bind_attention(nb::module_& module) {
  module.attr("max_head_dim") = max_head_dim;
  nb::class_<BoundCall>(module, "Call")
      .def(nb::init<std::string, nb::dict, const nb::dict&>())
      .def_prop_ro("out_shape", &BoundCall::out_shape)
      .def_prop_ro("gradient_shapes", &BoundCall::gradient_shapes)
      .def("forward", &BoundCall::run_forward)
      .def("backward", &BoundCall::run_backward);
}

}  // namespace regard::python
