#include "bindings.h"

namespace regard::python {

void bind_inspection(nb::module_& module) {
  module.def("attention_weights", [](const Views& inputs, const nb::dict& scalars,
                                     const Views& results, Executor& executor) {
    AttentionOptions options = to_options(inputs, scalars);
    options.executor = &executor;
    interruptibly([&] {
      if (const std::optional<View> rows = inputs.find("rows")) {
        attention_weights(inputs.at("q"), inputs.at("k"), *rows, results.at("out"), options);
      } else {
        attention_weights(inputs.at("q"), inputs.at("k"), results.at("out"), options);
      }
    });
  });

  module.def("attention_stats", [](const Views& inputs, const nb::dict& scalars,
                                   const Views& results, Executor& executor) {
    AttentionOptions options = to_options(inputs, scalars);
    options.executor = &executor;
    interruptibly([&] {
      attention_stats(inputs.at("q"), inputs.at("k"),
                      {.entropy = results.find("entropy"),
                       .mean_distance = results.find("mean_distance"),
                       .received = results.find("received"),
                       .top_keys = results.find("top_keys"),
                       .top_weights = results.find("top_weights"),
                       .targets = inputs.find("targets"),
                       .target_weights = results.find("target_weights")},
                      options);
    });
  });
}

}  // namespace regard::python
