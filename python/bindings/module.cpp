#include "base/errors.h"
#include "bindings.h"

NB_MODULE(_core, module) {
  using namespace regard::python;

  nb::register_exception_translator([](const std::exception_ptr& error, void* /*payload*/) {
    try {
      std::rethrow_exception(error);
    } catch (const regard::WrongType& wrong) {
      PyErr_SetString(PyExc_TypeError, wrong.what());
    }
  });
  module.attr("version") = REGARD_VERSION;
  bind_view(module);
  bind_executor(module);
  bind_cpu(module);
  bind_attention(module);
  bind_merge(module);
  bind_positions(module);
}
