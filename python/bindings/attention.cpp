#include <string>
#include <utility>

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

  void run_forward(nb::handle out, nb::handle lse, nb::handle state, Executor& executor) {
    call_.set_outputs(to_view(out), to_optional_view(lse), to_optional_view(state));
    const nb::gil_scoped_release release;
    forward(call_.problem(), executor);
  }

 private:
  std::optional<ConstView> array(const char* name) const {
    return to_optional_view(arrays_.get(name, nb::none()));
  }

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
        .sinks = array("sinks")};
    if (const auto offset = scalar("query_offset", int64_t{})) options.query_offset = *offset;
    if (const auto offsets = array("query_offset")) options.query_offset = *offsets;

    std::optional<Offsets> offsets;
    if (arrays_.contains("q_offsets")) {
      offsets = {.queries = to_view(arrays_["q_offsets"]), .keys = to_view(arrays_["k_offsets"])};
    }
    return {Checker(function_),    to_view(arrays_["q"]),         to_view(arrays_["k"]),
            to_view(arrays_["v"]), offsets ? &*offsets : nullptr, options};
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
      .def("forward", &BoundCall::run_forward, nb::arg("out"), nb::arg("lse").none(),
           nb::arg("state").none(), nb::arg("executor"));
}

}  // namespace regard::python
