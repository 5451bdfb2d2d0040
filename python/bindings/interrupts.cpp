#include <csignal>

#include "base/os/system.h"
#include "bindings.h"

namespace regard::python {
namespace {

unsigned long main_thread = 0;
// Both are built in, so calling them runs no Python code, and with it no handler.
nb::handle current_handler;
nb::handle default_handler;

}  // namespace

bool on_main_thread() {
  return PyThread_get_thread_ident() == main_thread;
}

/// Another handler may run any code and need not end the call, so it waits until that has ended.
bool take_sigint() {
  const nb::gil_scoped_acquire held;
  return current_handler(SIGINT).is(default_handler) && PyOS_InterruptOccurred() != 0;
}

void bind_interrupts(nb::module_& /*module*/) {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  after_fork([] { main_thread = PyThread_get_thread_ident(); });
  const nb::module_ signals = nb::module_::import_("_signal");
  current_handler = nb::getattr(signals, "getsignal").release();
  default_handler = nb::getattr(signals, "default_int_handler").release();
}

}  // namespace regard::python
