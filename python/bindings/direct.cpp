// The shortest way from Python to the kernel, for the plainest calls on torch tensors. A decoding
// step takes some ten microseconds, and the general way would add half as much again.
#include <stdexcept>

#include "attention/call.h"
#include "attention/forward.h"
#include "base/system.h"
#include "bindings.h"

namespace regard::python {
namespace {

bool is_plain(const View& q, const View& k, const View& v, bool grouped, bool heads_inner) {
  if (q.rank() != 4 || k.rank() != 4 || v.rank() != 4 || k.dtype() != q.dtype()) return false;
  const bool layout_matters = heads_inner && q.shape()[1] > 1 && q.shape()[2] > 1;
  return !layout_matters && (grouped || k.shape()[1] == q.shape()[1]);
}

/// Returns None for a call that is not plain, or is wrong. The general way then deals with it.
nb::object attend(nb::handle q, nb::handle k, nb::handle v, nb::handle scale, nb::handle causal,
                  std::optional<int64_t> query_offset, bool grouped, bool heads_inner,
                  Executor& executor) {
  const std::optional<View> views[] = {plain_tensor_view(q), plain_tensor_view(k),
                                       plain_tensor_view(v)};
  if (!views[0] || !views[1] || !views[2] ||
      !is_plain(*views[0], *views[1], *views[2], grouped, heads_inner) ||
      !PyBool_Check(causal.ptr()) || !(scale.is_none() || PyFloat_CheckExact(scale.ptr()))) {
    return nb::none();
  }
  AttentionOptions options{.causal = causal.ptr() == Py_True};
  if (!scale.is_none()) options.scale = PyFloat_AsDouble(scale.ptr());
  if (query_offset) options.query_offset = *query_offset;
  std::optional<Call> call;
  try {
    call.emplace(Checker("attention"), Arguments{.q = *views[0], .k = *views[1], .v = *views[2]},
                 options);
  } catch (const std::invalid_argument&) {
    return nb::none();
  }

  const Dims& shape = call->out_shape();
  static const nb::handle new_empty = nb::getattr(q.type(), "new_empty").release();
  nb::object out = new_empty(q, shape[0], shape[1], shape[2], shape[3]);
  const std::optional<View> view = plain_tensor_view(out);
  if (!view) return nb::none();
  advise_huge_pages(view->data(), element_count(shape) * size_of(view->dtype()));
  call->set_outputs(*view, std::nullopt, std::nullopt);
  {
    const nb::gil_scoped_release release;
    forward(call->problem(), executor);
  }
  return out;
}

}  // namespace

void bind_direct(nb::module_& module) {
  module.def("attend_directly", attend, nb::arg().none(), nb::arg().none(), nb::arg().none(),
             nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace regard::python
