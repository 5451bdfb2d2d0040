// The layers are public only in C++. Here the benchmark times them, and the tests compare them
// with PyTorch's.
#include "bindings.h"

namespace regard::python {
namespace {

/// Sets the fields whose names a dictionary has.
class Fields {
 public:
  explicit Fields(nb::dict given) : given_(std::move(given)) {}

  template <class Field>
  const Fields& operator()(const char* name, Field& field) const {
    if (!given_.contains(name)) return *this;
    if constexpr (std::is_enum_v<Field>) {
      field = static_cast<Field>(nb::cast<int>(given_[name]));
    } else {
      field = nb::cast<Field>(given_[name]);
    }
    return *this;
  }

 private:
  nb::dict given_;
};

Layer make_layer(std::string_view kind, const nb::dict& given, int dtype_number) {
  const Fields set(given);
  const auto dtype = static_cast<DType>(dtype_number);
  std::mt19937_64 random(given.size());
  LinearOptions linear;
  EmbeddingOptions embedding;
  ResidualBlockOptions block;
  auto& [attention, feed_forward, norm, pre_norm] = block;
  std::optional<double> base;
  set("inputs", linear.inputs)("outputs", linear.outputs)("bias", linear.bias);
  set("vocabulary", embedding.vocabulary)("width", embedding.width);
  set("positions", embedding.positions)("max_length", embedding.max_length);
  set("scale", embedding.scale)("scale", attention.scale)("rotary", base);
  set("width", attention.width)("heads", attention.heads)("kv_heads", attention.kv_heads);
  set("head_dim", attention.head_dim)("source_width", attention.source_width);
  set("causal", attention.causal)("left", attention.window.left)("bias", attention.bias);
  set("width", feed_forward.width)("hidden", feed_forward.hidden)("gated", feed_forward.gated);
  set("activation", feed_forward.activation)("bias", feed_forward.bias);
  set("width", norm.width)("norm", norm.kind)("pre_norm", pre_norm);
  if (base) attention.rotary = Rotary{*base};
  if (kind == "Linear") return Linear(linear, random, dtype);
  if (kind == "Embedding") return Embedding(embedding, random, dtype);
  if (kind == "Norm") return Norm(norm);
  if (kind == "FeedForward") return FeedForward(feed_forward, random, dtype);
  if (kind == "MultiHeadAttention") return MultiHeadAttention(attention, random, dtype);
  return ResidualBlock(block, random, dtype);
}

}  // namespace

void bind_layers(nb::module_& module) {
  nb::class_<Parameter>(module, "Parameter")
      .def("name", &Parameter::name)
      .def("shape", [](const Parameter& parameter) { return to_tuple(parameter.shape()); })
      .def("assign", [](const Parameter& own, nb::handle from) { own.assign(to_view(from)); })
      .def("read", [](const Parameter& own, nb::handle to) { own.read(to_view(to)); })
      .def("read_gradient",
           [](const Parameter& own, nb::handle to) { own.read_gradient(to_view(to)); });
  nb::class_<Tape>(module, "Tape").def(nb::init<>());

  module.def("make_layer", make_layer);
  nb::class_<Layer>(module, "Layer")
      .def("parameters", &Layer::parameters)
      .def(
          "forward",
          [](const Layer& layer, const Views& arrays, Tape* tape) {
            layer.forward(arrays.at("x"), arrays.at("y"),
                          {.tape = tape,
                           .offsets = to_integers(arrays.find("offsets")),
                           .source = arrays.find("source")});
          },
          nb::arg(), nb::arg().none())
      .def("backward", [](const Layer& layer, const Views& arrays, Tape& tape) {
        layer.backward(tape, arrays.at("d_y"), {arrays.find("d_x"), arrays.find("d_source")});
      });

  module.def("cross_entropy", [](const Views& arrays) {
    return cross_entropy(arrays.at("logits"), arrays.at("targets"), {arrays.find("d_logits")});
  });
}

}  // namespace regard::python
