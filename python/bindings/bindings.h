// The private module regard._core. The Python package checks Python types and allocates outputs;
// every other check is the library's.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "base/threads/interrupt.h"
#include "regard/regard.h"

namespace regard::python {

namespace nb = nanobind;

/// From (address, dtype number, shape, strides, device, owner), as `regard._arrays.describe` makes
/// it.
View to_view(nb::handle description);
/// A torch tensor's memory, unless anything about the tensor is unusual.
std::optional<View> plain_tensor_view(nb::handle array, bool is_new = false);

/// Arrays by argument name. It keeps them alive, and can be read without the GIL.
class Views {
 public:
  /// Leaves out the entries that are None. `describe` is that of a `regard._kinds.Kind`.
  Views(nb::handle describe, nb::handle function, const nb::dict& arrays);

  std::optional<View> find(std::string_view name) const;
  View at(std::string_view name) const { return find(name).value(); }

 private:
  struct Entry {
    std::string name;
    View view;
    nb::object owner;
  };
  std::vector<Entry> entries_;
};

/// `scalars` holds, by name, the options that were given and are not arrays.
AttentionOptions to_options(const Views& arrays, const nb::dict& scalars);

/// The same for the direct way, from the options as the caller gave them. It is false if any is
/// unusual, or is missing from `defaults` unless that is None.
bool read_plain_options(const nb::dict& given, nb::handle defaults, bool records_gradients,
                        AttentionOptions& options);

/// A plain 4-D tensor's memory, unless autograd has to see it.
std::optional<ConstView> plain_input(nb::handle array, bool records_gradients);

/// The integer, if that is its very type and it fits.
std::optional<std::int64_t> plain_integer(nb::handle value);

/// Over words that stay the caller's.
BlockMask borrow_mask(const ConstView& words);

/// A NumPy array that keeps the mask alive.
nb::object words_of(const BlockMask& mask);

nb::tuple to_tuple(const Dims& dims);

/// A contiguous array of int64, or nothing.
std::span<const std::int64_t> to_integers(const std::optional<View>& view);

nb::list to_texts(const std::vector<std::string>& texts);

bool on_main_thread();
bool take_sigint();

/// Runs `call` without the GIL. Ctrl-C ends it, unless the program has a handler of its own.
template <class Call>
auto interruptibly(const Call& call) {
  try {
    const nb::gil_scoped_release release;
    if (!on_main_thread()) return call();
    const Interrupt interrupt(take_sigint);
    return call();
  } catch (const Interrupted&) {
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw nb::python_error();
  }
}

void bind_view(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_executor(nb::module_& module);
void bind_file(nb::module_& module);
void bind_cpu(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_block_mask(nb::module_& parent);
void bind_delta_rule(nb::module_& module);
void bind_direct(nb::module_& module);
void bind_inspection(nb::module_& module);
void bind_kv_cache(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_merge(nb::module_& module);
void bind_model(nb::module_& module);
void bind_settings(nb::module_& module);
void bind_interrupts(nb::module_& module);
void bind_trainer(nb::module_& module);
void bind_positions(nb::module_& module);
void bind_probe(nb::module_& module);
void bind_program(nb::module_& module);

}  // namespace regard::python
