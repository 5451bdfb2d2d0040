#include "bindings.h"

namespace regard::python {
namespace {

unsigned long main_thread = 0;

}  // namespace

bool on_main_thread() {
  return PyThread_get_thread_ident() == main_thread;
}

/// Python's handler may run any code, so it waits until the call has ended.
bool sigint_is_pending() {
  const nb::gil_scoped_acquire held;
  if (PyOS_InterruptOccurred() == 0) return false;
  PyErr_SetInterrupt();
  return true;
}

void bind_interrupts(nb::module_& /*module*/) {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
}

}  // namespace regard::python
