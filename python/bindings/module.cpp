#include <cerrno>
#include <filesystem>

#include "base/errors.h"
#include "bindings.h"

NB_MODULE(_core, module) {
  using namespace regard::python;

  nb::register_exception_translator([](const std::exception_ptr& error, void* /*payload*/) {
    try {
      std::rethrow_exception(error);
    } catch (const regard::WrongType& wrong) {
      PyErr_SetString(PyExc_TypeError, wrong.what());
    } catch (const std::filesystem::filesystem_error& failure) {
      errno = failure.code().value();
      PyErr_SetFromErrnoWithFilename(PyExc_OSError, failure.path1().c_str());

    } catch (const std::bad_alloc&) {
      PyErr_SetString(PyExc_MemoryError, "Regard cannot get the memory that this call needs");
    } catch (const std::invalid_argument& wrong) {
      // The message may hold a file's name, which need not be UTF-8.
      PyErr_SetObject(PyExc_ValueError, nb::steal(PyUnicode_DecodeFSDefault(wrong.what())).ptr());
    }
  });
  // torch keeps our operators, and through them our objects, alive past the interpreter's end.
  nb::set_leak_warnings(false);
  module.attr("version") = REGARD_VERSION;
  bind_view(module);
  bind_exchange(module);
  bind_executor(module);
  bind_file(module);
  bind_cpu(module);
  bind_program(module);
  bind_attention(module);
  bind_delta_rule(module);
  bind_block_mask(module);
  bind_direct(module);
  bind_inspection(module);
  bind_kv_cache(module);
  bind_merge(module);
  bind_positions(module);
  bind_layers(module);
  bind_model(module);
  bind_probe(module);
  bind_engine(module);
  bind_settings(module);
  bind_interrupts(module);
  bind_trainer(module);
}
