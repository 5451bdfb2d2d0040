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
  // torch keeps our operators, and through them our objects, alive past the interpreter's end.
  nb::set_leak_warnings(false);
  module.attr("version") = REGARD_VERSION;
  bind_view(module);
  bind_executor(module);
  bind_cpu(module);
  bind_attention(module);
  bind_merge(module);
  bind_positions(module);
}
