#include "c/boundary.h"
#include "regard/backward.h"

using regard::View;
using regard::c::GivenOptions;
using regard::c::guarded;
using regard::c::Reader;

namespace {

bool is_packed(const Reader& read, const GivenOptions& given) {
  if (given.q_offsets.has_value() != given.k_offsets.has_value())
    read.refuse("only one of q_offsets and k_offsets is given, expected both or neither");
  return given.q_offsets.has_value();
}

}  // namespace

regard_status regard_attention(const regard_view* q, const regard_view* k, const regard_view* v,
                               const regard_view* out, const regard_attention_options* options) {
  return guarded(__func__, [&](const Reader& read) {
    const GivenOptions given(read, options);
    const View queries = read.view("q", q);
    const View keys = read.view("k", k);
    const View values = read.view("v", v);
    if (is_packed(read, given)) {
      regard::attention_varlen(queries, keys, values, *given.q_offsets, *given.k_offsets,
                               read.view("out", out), given.options);
    } else {
      regard::attention(queries, keys, values, read.view("out", out), given.options);
    }
  });
}

regard_status regard_attention_paged(const regard_view* q, const regard_view* k,
                                     const regard_view* v, const regard_view* table,
                                     const regard_view* lengths, const regard_view* out,
                                     const regard_attention_options* options) {
  return guarded(__func__, [&](const Reader& read) {
    const GivenOptions given(read, options);
    given.refuse_k_offsets(read);
    const View queries = read.view("q", q);
    const regard::KeyPages pages{read.view("k", k), read.view("v", v), read.view("table", table),
                                 read.view("lengths", lengths)};
    if (given.q_offsets) {
      regard::attention_paged_varlen(queries, pages, *given.q_offsets, read.view("out", out),
                                     given.options);
    } else {
      regard::attention_paged(queries, pages, read.view("out", out), given.options);
    }
  });
}

regard_status regard_attention_backward(const regard_view* q, const regard_view* k,
                                        const regard_view* v, const regard_backward* backward,
                                        const regard_attention_options* options) {
  return guarded(__func__, [&](const Reader& read) {
    const GivenOptions given(read, options);
    const regard_backward views = read.whole("backward", &read.required("backward", backward));
    const View queries = read.view("q", q);
    const View keys = read.view("k", k);
    const View values = read.view("v", v);
    const regard::BackwardInputs inputs{.out = read.view("out", views.out),
                                        .state = read.view("state", views.state),
                                        .d_out = read.view("d_out", views.d_out),
                                        .d_lse = read.optional_view("d_lse", views.d_lse)};
    const regard::Gradients gradients{
        .q = read.optional_view("d_q", views.d_q),
        .k = read.optional_view("d_k", views.d_k),
        .v = read.optional_view("d_v", views.d_v),
        .bias = read.optional_view("d_bias", views.d_bias),
        .sinks = read.optional_view("d_sinks", views.d_sinks),
        .relative_bias = read.optional_view("d_relative_bias", views.d_relative_bias),
        .alibi_slopes = read.optional_view("d_alibi_slopes", views.d_alibi_slopes)};
    if (is_packed(read, given)) {
      regard::attention_varlen_backward(queries, keys, values, *given.q_offsets, *given.k_offsets,
                                        inputs, gradients, given.options);
    } else {
      regard::attention_backward(queries, keys, values, inputs, gradients, given.options);
    }
  });
}
