// The shortest way from Python to the kernel, for ordinary calls on 4-D torch tensors. A decoding
// step takes some ten microseconds, and the general way would add half as much again.
// Both functions return None for a call that is unusual, which the general way then takes.
#include <stdexcept>

#include "attention/call.h"
#include "attention/forward/forward.h"
#include "base/os/system.h"
#include "bindings.h"

namespace regard::python {
namespace {

using Integer = std::optional<int64_t>;

/// False if `array` is given and is not a plain 4-D tensor.
bool read(nb::handle array, std::optional<ConstView>& view) {
  if (array.is_none()) return true;
  view = plain_tensor_view(array);
  return view && view->rank() == 4;
}

bool wants_gradient(nb::handle array) {
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  return !array.is_none() && array.attr(requires_grad).is(Py_True);
}

/// False if either has an unusual type.
bool read(nb::handle scale, nb::handle causal, AttentionOptions& options) {
  options.causal = causal.ptr() == Py_True;
  if (PyFloat_CheckExact(scale.ptr())) options.scale = PyFloat_AsDouble(scale.ptr());
  return PyBool_Check(causal.ptr()) && (scale.is_none() || options.scale);
}

/// A new 4-D tensor of the type of `like`, and its memory if it is plain.
std::pair<nb::object, std::optional<View>> new_output(nb::handle like, const Dims& shape) {
  static const nb::handle new_empty = nb::getattr(like.type(), "new_empty").release();
  nb::object out = new_empty(like, shape[0], shape[1], shape[2], shape[3]);
  std::optional<View> view = plain_tensor_view(out);
  if (view) advise_huge_pages(view->data(), element_count(shape) * size_of(view->dtype()));
  return {std::move(out), view};
}

/// `arrays` are q, k, v, mask and bias. With `tokens_first` the output is (B, L, H, Dv).
nb::object attend_directly(const nb::tuple& arrays, nb::handle scale, nb::handle causal,
                           Integer query_offset, Integer left, Integer right, bool tokens_first,
                           bool records_gradients, Executor& executor) {
  std::optional<ConstView> q;
  std::optional<ConstView> k;
  std::optional<ConstView> v;
  AttentionOptions options{.window = {left, right}};
  if (!read(arrays[0], q) || !read(arrays[1], k) || !read(arrays[2], v) || !q || !k || !v ||
      !read(arrays[3], options.mask) || !read(arrays[4], options.bias) ||
      k->dtype() != q->dtype() || !read(scale, causal, options)) {
    return nb::none();
  }
  for (const nb::handle array : arrays) {
    if (records_gradients && wants_gradient(array)) return nb::none();
  }
  if (query_offset) options.query_offset = *query_offset;
  std::optional<Call> call;
  try {
    call.emplace(Checker("attention"), Arguments{.q = *q, .k = *k, .v = *v}, options);
  } catch (const std::invalid_argument&) {
    return nb::none();
  }

  Dims shape = call->out_shape();
  if (tokens_first) std::swap(shape[1], shape[2]);
  auto [out, view] = new_output(arrays[0], shape);
  if (!view) return nb::none();
  call->set_outputs(tokens_first ? view->transposed(1, 2) : *view, std::nullopt, std::nullopt);
  {
    const nb::gil_scoped_release release;
    forward(call->problem(), executor);
  }
  return out;
}

/// The integer, if that is its very type and it fits.
Integer plain_integer(nb::handle value) {
  int64_t number = 0;
  return PyLong_CheckExact(value.ptr()) && nb::try_cast(value, number) ? Integer(number)
                                                                       : std::nullopt;
}

nb::object attend_cache_directly(const KVCache& cache, const nb::list& sequences,
                                 nb::handle queries, nb::handle layer, nb::handle scale,
                                 nb::handle causal, bool records_gradients, Executor& executor) {
  std::optional<ConstView> q;
  AttentionOptions options{.executor = &executor};
  const Integer layer_number = plain_integer(layer);
  if (!read(queries, q) || !q || !layer_number || !read(scale, causal, options) ||
      (records_gradients && wants_gradient(queries))) {
    return nb::none();
  }
  std::vector<int64_t> ids;
  for (const nb::handle sequence : sequences) {
    const Integer id = plain_integer(sequence);
    if (!id) return nb::none();
    ids.push_back(*id);
  }
  Dims shape = q->shape();
  if (shape[0] != std::ssize(ids) || shape[3] != cache.options().head_dim) return nb::none();
  shape[3] = cache.options().value_dim.value_or(0);
  auto [out, view] = new_output(queries, shape);
  if (!view) return nb::none();
  {
    const nb::gil_scoped_release release;
    cache.attend(ids, *q, *view, *layer_number, options);
  }
  return out;
}

}  // namespace

void bind_direct(nb::module_& module) {
  using nb::arg;
  module.def("attend_directly", attend_directly, arg("arrays"), arg("scale").none(),
             arg("causal").none(), arg("query_offset").none(), arg("left").none(),
             arg("right").none(), arg("tokens_first"), arg("records_gradients"), arg("executor"));
  module.def("attend_cache_directly", attend_cache_directly, arg("cache"), arg("sequences"),
             arg("q").none(), arg("layer").none(), arg("scale").none(), arg("causal").none(),
             arg("records_gradients"), arg("executor"));
}

}  // namespace regard::python
