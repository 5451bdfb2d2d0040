// The shortest way from Python to the kernel, for ordinary calls on 4-D torch tensors. A decoding
// step takes some ten microseconds, and the general way would add half as much again.
#include <stdexcept>

#include "attention/call.h"
#include "attention/forward.h"
#include "base/system.h"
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

/// Returns None for a call that is unusual, or wrong. The general way then deals with it. With
/// `tokens_first` the output is (B, L, H, Dv).
nb::object attend_directly(const nb::tuple& arrays, nb::handle scale, nb::handle causal,
                           Integer query_offset, Integer left, Integer right, bool tokens_first,
                           bool records_gradients, Executor& executor) {
  std::optional<ConstView> q;
  std::optional<ConstView> k;
  std::optional<ConstView> v;
  AttentionOptions options{.causal = causal.ptr() == Py_True, .window = {left, right}};
  if (!read(arrays[0], q) || !read(arrays[1], k) || !read(arrays[2], v) || !q || !k || !v ||
      !read(arrays[3], options.mask) || !read(arrays[4], options.bias) ||
      k->dtype() != q->dtype() || !PyBool_Check(causal.ptr()) ||
      !(scale.is_none() || PyFloat_CheckExact(scale.ptr()))) {
    return nb::none();
  }
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  for (const nb::handle array : arrays) {
    if (records_gradients && !array.is_none() && array.attr(requires_grad).is(Py_True))
      return nb::none();
  }
  if (!scale.is_none()) options.scale = PyFloat_AsDouble(scale.ptr());
  if (query_offset) options.query_offset = *query_offset;
  std::optional<Call> call;
  try {
    call.emplace(Checker("attention"), Arguments{.q = *q, .k = *k, .v = *v}, options);
  } catch (const std::invalid_argument&) {
    return nb::none();
  }

  Dims shape = call->out_shape();
  if (tokens_first) std::swap(shape[1], shape[2]);
  const nb::object like = arrays[0];
  static const nb::handle new_empty = nb::getattr(like.type(), "new_empty").release();
  nb::object out = new_empty(like, shape[0], shape[1], shape[2], shape[3]);
  const std::optional<View> view = plain_tensor_view(out);
  if (!view) return nb::none();
  advise_huge_pages(view->data(), element_count(shape) * size_of(view->dtype()));
  call->set_outputs(tokens_first ? view->transposed(1, 2) : *view, std::nullopt, std::nullopt);
  {
    const nb::gil_scoped_release release;
    forward(call->problem(), executor);
  }
  return out;
}

}  // namespace

void bind_direct(nb::module_& module) {
  module.def("attend_directly", attend_directly, nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace regard::python
