#include "bindings.h"
#include "cpu/probes.h"
#include "layers/modules/linear.h"
#include "layers/quantised/quantised_weights.h"

namespace regard::python {
namespace {

/// For the benchmark. Its arrays are contiguous float32.
class Int8Linear {
 public:
  explicit Int8Linear(const Views& arrays)
      : weights_(set_.add("weight", arrays.at("weight").shape())) {
    set_.allocate();
    weights_->clear_padding();
    layers::quantise(arrays.at("weight"), *weights_, 0, 0);
  }
  Int8Linear(const Int8Linear&) = delete;
  Int8Linear& operator=(const Int8Linear&) = delete;

  void forward(const Views& arrays) const {
    const auto matrix = [&](const char* name) {
      const View view = arrays.at(name);
      return layers::Matrix{static_cast<float*>(view.data()), view.shape()[0], view.shape()[1],
                            view.shape()[1]};
    };
    layers::Pass pass(nullptr);
    layers::Linear(weights_, nullptr).forward(pass, matrix("x"), matrix("y"));
  }

 private:
  layers::WeightSet set_{layers::all_of(formats::rotated_int8)};
  layers::Weights* weights_;
};

}  // namespace

void bind_cpu(nb::module_& module) {
  module.def("cpu_info", [] {
    const CpuInfo info = cpu_info();
    return nb::make_tuple(info.name, info.isa, info.available, info.threads);
  });

  nb::class_<Int8Linear>(module, "Int8Linear")
      .def(nb::init<const Views&>())
      .def("forward", &Int8Linear::forward);
  module.def("exercise", [](int dtype, std::int64_t rounds, Executor& executor) {
    return cpu::exercise(static_cast<DType>(dtype), rounds, executor);
  });
  module.def("read_through", [](nb::handle buffer, Executor& executor) {
    const View view = to_view(buffer);
    return cpu::read_through(
        {static_cast<const float*>(view.data()), static_cast<std::size_t>(view.shape()[0])},
        executor);
  });
}

}  // namespace regard::python
