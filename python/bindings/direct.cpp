// The shortest way from Python to the kernel, for ordinary calls on 4-D torch tensors. A decoding
// step takes some ten microseconds, and the general way would add half as much again.
// Both functions return None for a call that is unusual, which the general way then takes.
#include <stdexcept>

#include "attention/call.h"
#include "base/os/system.h"
#include "bindings.h"

namespace regard::python {
namespace {

using Integer = std::optional<int64_t>;

/// A new 4-D tensor of the type of `like`, and its memory if it is plain.
std::pair<nb::object, std::optional<View>> new_output(nb::handle like, const Dims& shape) {
  static const nb::handle new_empty = nb::getattr(like.type(), "new_empty").release();
  nb::object out = new_empty(like, shape[0], shape[1], shape[2], shape[3]);
  std::optional<View> view = plain_tensor_view(out, true);
  if (view) advise_huge_pages(view->data(), element_count(shape) * size_of(view->dtype()));
  return {std::move(out), view};
}

/// With `tokens_first` the output is (B, L, H, Dv).
nb::object attend_directly(nb::handle queries, nb::handle keys, nb::handle values,
                           const nb::dict& given, nb::handle defaults, bool tokens_first,
                           bool records_gradients, Executor& executor) {
  AttentionOptions options;
  if (!read_plain_options(given, defaults, records_gradients, options)) return nb::none();
  const std::optional<ConstView> q = plain_input(queries, records_gradients);
  if (!q) return nb::none();
  const std::optional<ConstView> k = plain_input(keys, records_gradients);
  const std::optional<ConstView> v = plain_input(values, records_gradients);
  if (!k || !v || k->dtype() != q->dtype()) return nb::none();

  std::optional<Call> call;
  try {
    call.emplace(Checker("attention"), Arguments{.q = *q, .k = *k, .v = *v}, options);
  } catch (const std::invalid_argument&) {
    return nb::none();
  }

  Dims shape = call->out_shape();
  if (tokens_first) std::swap(shape[1], shape[2]);
  auto [out, view] = new_output(queries, shape);
  if (!view) return nb::none();
  call->set_outputs(tokens_first ? view->transposed(1, 2) : *view, std::nullopt, std::nullopt);
  interruptibly([&] { call->forward(executor); });
  return out;
}

nb::object attend_cache_directly(const KVCache& cache, const nb::list& sequences,
                                 nb::handle queries, nb::handle layer, const nb::dict& given,
                                 nb::handle defaults, bool records_gradients, Executor& executor) {
  AttentionOptions options{.executor = &executor};
  const std::optional<ConstView> q = plain_input(queries, records_gradients);
  const Integer layer_number = plain_integer(layer);
  if (!q || !layer_number || !read_plain_options(given, defaults, records_gradients, options)) {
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
  interruptibly([&] { cache.attend(ids, *q, *view, *layer_number, options); });
  return out;
}

}  // namespace

void bind_direct(nb::module_& module) {
  using nb::arg;
  module.def("attend_directly", attend_directly, arg("q").none(), arg("k").none(), arg("v").none(),
             arg("options"), arg("defaults").none(), arg("tokens_first"), arg("records_gradients"),
             arg("executor"));
  module.def("attend_cache_directly", attend_cache_directly, arg("cache"), arg("sequences"),
             arg("q").none(), arg("layer").none(), arg("options"), arg("defaults"),
             arg("records_gradients"), arg("executor"));
}

}  // namespace regard::python
