#include "attention/call.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "attention/program/program.h"
#include "base/os/float_mode.h"

namespace regard {
namespace {

template <class Value>
bool is_given(const Value& value) {
  if constexpr (std::is_same_v<Value, Window>) {
    return value.left || value.right;
  } else if constexpr (requires { value.index(); }) {
    return value.index() != 0;
  } else {
    return static_cast<bool>(value);
  }
}

/// The name of an option that is given and has this rule, or lacks it, or else an empty one.
std::string_view given_with(bool OptionRules::* rule, const AttentionOptions& options,
                            bool has = true) {
  std::string_view name;
  for_each_option([&](const auto& option) {
    if (option.rules.*rule == has && is_given(options.*option.member)) name = option.name;
  });
  return name;
}

int64_t heads_of(const ConstView& view) {
  return view.rank() >= 3 ? view.shape()[-3] : 1;
}

}  // namespace

Call::Call(const Checker& check, const Arguments& arguments, const AttentionOptions& options)
    : check_(check) {
  const Name absent = check.on_host() ? "" : given_with(&OptionRules::on_gpu, options, false);
  if (!absent.empty()) check.refuse(absent, " was given, expected none on a GPU");
  if (arguments.pages != nullptr) {
    set_paged(arguments);
  } else {
    check_types(arguments.q, arguments.k, arguments.v);
    arguments.q_offsets ? set_packed(arguments) : set_dense(arguments.q, arguments.k, arguments.v);
  }
  problem_.invariant = arguments.invariant;
  set_scoring(options);
  if (arguments.w) set_additive(*arguments.w, options);
  set_dropout(options);
  set_tolerance(options);
  check.in_range("precision", static_cast<int>(options.precision), 0,
                 static_cast<int>(Precision::int8));
  problem_.precision = options.precision;
  set_positions(options);
  set_masks(options);
  if (options.blocks) set_blocks(*options.blocks);
  if (arguments.program != nullptr) set_program(*arguments.program);
}

void Call::set_program(const Program& program) {
  if (!check_.on_host()) check_.refuse("score_mod was given, expected none on a GPU");
  if (problem_.heads > 0) {
    check_.in_range("the program's group", program.group(), problem_.group(), problem_.group());
  }
  problem_.program = &program;
}

void Call::check_types(const ConstView& q, const ConstView& k, const ConstView& v) const {
  check_.well_formed("q", q);
  check_.well_formed("k", k);
  check_.well_formed("v", v);
  check_.floating("q", q);
  if (k.dtype() != q.dtype() && (q.dtype() != DType::float32 || size_of(k.dtype()) != 2)) {
    check_.refuse<WrongType>("k has type ", k.dtype(), ", expected ", q.dtype(), " like q",
                             q.dtype() == DType::float32 ? ", or a 16-bit type" : "");
  }
  if (v.dtype() != k.dtype()) {
    check_.refuse<WrongType>("v has type ", v.dtype(), ", expected ", k.dtype(), " like k");
  }
}

/// The views are (..., heads, length, size), and `batch` is set.
void Call::set_sizes(const ConstView& q, const ConstView& k, const ConstView& v) {
  Problem& p = problem_;
  p.heads = heads_of(q);
  p.kv_heads = heads_of(k);
  p.query_len = q.shape()[-2];
  p.key_len = k.shape()[-2];
  check_.in_range("the head size of q", q.shape()[-1], 1, max_head_dim);
  check_.in_range("the length of q", p.query_len, 0, max_length);
  check_.in_range("the length of k", p.key_len, 0, max_length);
  check_.in_range("the head count of q", p.heads, 0, max_length);
  p.head_dim = static_cast<int>(q.shape()[-1]);
  if (k.shape()[-1] != p.head_dim) {
    check_.refuse("k has head size ", k.shape()[-1], ", expected ", p.head_dim, " like q");
  }
  check_.in_range("the head size of v", v.shape()[-1], 1, max_head_dim);
  p.value_dim = static_cast<int>(v.shape()[-1]);
  if (v.shape()[-2] != p.key_len) {
    check_.refuse("v has length ", v.shape()[-2], ", expected ", p.key_len, " like k");
  }
  if (heads_of(v) != p.kv_heads) {
    check_.refuse("v has ", heads_of(v), " heads, expected ", p.kv_heads, " like k");
  }
  if (p.kv_heads == 0 ? p.heads != 0 : p.heads % p.kv_heads != 0) {
    check_.refuse("k has ", p.kv_heads, " heads, expected a divisor of the ", p.heads,
                  " heads of q");
  }
  p.q = Input(q, p.batch, Axes::head_row_column);
  p.k = Input(k, p.batch, Axes::head_row_column);
  p.v = Input(v, p.batch, Axes::head_row_column);
}

void Call::set_dense(const ConstView& q, const ConstView& k, const ConstView& v) {
  Dims& batch = problem_.batch;
  const auto join = [&](Name name, const ConstView& view) {
    if (view.rank() < 2) {
      check_.refuse(name, " has shape ", view.shape(),
                    ", expected (..., heads, length, head size) or (length, head size)");
    }
    const Dims own = drop_last(view.shape(), 3);
    Dims joined = own.size() > batch.size() ? own : batch;
    for (int axis = -std::min(own.size(), batch.size()); axis < 0; ++axis) {
      if (own[axis] != batch[axis] && own[axis] != 1 && batch[axis] != 1) {
        check_.refuse(name, " has shape ", view.shape(),
                      ", expected leading axes that broadcast with ", batch);
      }
      joined[axis] = own[axis] == 1 ? batch[axis] : own[axis];
    }
    batch = joined;
  };
  join("q", q);
  join("k", k);
  join("v", v);
  set_sizes(q, k, v);
  const bool matrices = q.rank() == 2 && k.rank() == 2 && v.rank() == 2;
  out_shape_ = concat(matrices ? Dims{} : concat(batch, {problem_.heads}),
                      {problem_.query_len, problem_.value_dim});
  check_.well_formed("the output", ConstView(this, q.dtype(), out_shape_).on(q.device()));
}

ConstView Call::heads_first(Name name, const ConstView& view) const {
  if (view.rank() != 3) {
    check_.refuse(name, " has shape ", view.shape(), ", expected (tokens, heads, head size)");
  }
  return view.transposed(0, 1);
}

void Call::set_packed(const Arguments& arguments) {
  const ConstView& q_offsets = *arguments.q_offsets;
  if (q_offsets.rank() != 1 || q_offsets.shape()[0] < 1) {
    check_.refuse("q_offsets has shape ", q_offsets.shape(), ", expected (sequences + 1,)");
  }
  check_.shape("k_offsets", *arguments.k_offsets, q_offsets.shape());
  problem_.batch = {q_offsets.shape()[0] - 1};
  const ConstView queries = heads_first("q", arguments.q);
  const ConstView keys = heads_first("k", arguments.k);
  set_sizes(queries, keys, heads_first("v", arguments.v));
  problem_.q_offsets = offsets("q_offsets", q_offsets, problem_.query_len);
  problem_.k_offsets = offsets("k_offsets", *arguments.k_offsets, problem_.key_len);
  out_shape_ = {problem_.query_len, problem_.heads, problem_.value_dim};
}

void Call::set_paged(const Arguments& arguments) {
  const ConstView& q = arguments.q;
  const Dims& page = arguments.k.shape();
  const PageTable& pages = *arguments.pages;
  check_.well_formed("q", q);
  check_.floating("q", q);
  if ((q.dtype() == DType::float64) != (arguments.k.dtype() == DType::float64)) {
    check_.refuse<WrongType>(
        "q has type ", q.dtype(), ", expected ",
        q.dtype() == DType::float64 ? "float32, bfloat16 or float16" : "float64",
        " for keys of type ", arguments.k.dtype());
  }
  if (!arguments.q_offsets && (q.rank() != 4 || q.shape()[0] != pages.sequences())) {
    check_.refuse("q has shape ", q.shape(), ", expected (", pages.sequences(),
                  ", heads, length, head size) for ", pages.sequences(), " sequences");
  }
  const ConstView queries = arguments.q_offsets ? heads_first("q", q) : q;
  if (q.shape()[-1] != page[2] || (page[0] > 0 && heads_of(queries) % page[0] != 0)) {
    check_.refuse("q has shape ", q.shape(), ", expected head size ", page[2],
                  " and a multiple of the keys' ", page[0], " heads");
  }
  problem_.batch = {pages.sequences()};
  set_sizes(queries, arguments.k, arguments.v);
  problem_.pages = &pages;
  problem_.key_len = pages.longest();
  if (arguments.q_offsets) {
    check_.shape("q_offsets", *arguments.q_offsets, {pages.sequences() + 1});
    problem_.q_offsets = offsets("q_offsets", *arguments.q_offsets, problem_.query_len);
  }
  out_shape_ = concat(drop_last(q.shape(), 1), {problem_.value_dim});
}

Input Call::offsets(Name name, const ConstView& view, int64_t tokens) const {
  check_.offsets(name, view, tokens);
  return {view, problem_.batch, Axes::none};
}

void Call::set_scoring(const AttentionOptions& options) {
  const KernelFloatMode mode;
  // Both are used in float32, the softcap as its reciprocal too.
  problem_.scale = options.scale.value_or(1 / std::sqrt(problem_.head_dim));
  if (!(std::abs(problem_.scale) <= 1e38)) {
    check_.refuse("scale is ", problem_.scale, ", expected a number from -1e38 to 1e38");
  }
  problem_.softcap = options.softcap;
  if (options.softcap && !(*options.softcap >= 1e-30 && *options.softcap <= 1e30)) {
    check_.refuse("softcap is ", *options.softcap,
                  ", expected a number from 1e-30 to 1e30; leave it out for no cap");
  }
  std::apply([&]<class... Term>(Term&... term) { ((term = Term(*this, options)), ...); },
             problem_.terms);
  problem_.sinks = per_head("sinks", options.sinks);
  if (options.relative_bias) relative_bias_shape_ = options.relative_bias->shape();
  if (options.alibi_slopes) alibi_slopes_shape_ = options.alibi_slopes->shape();
  if (options.sinks) sinks_shape_ = options.sinks->shape();
}

void Call::set_additive(const ConstView& w, const AttentionOptions& options) {
  if (options.scale) check_.refuse("scale is ", *options.scale, ", expected none: scale w instead");
  if (w.rank() == 0 || w.shape()[-1] != problem_.head_dim) {
    check_.refuse("w has shape ", w.shape(), ", expected (", problem_.head_dim,
                  ",) or one such row for each head");
  }
  problem_.w = rows_per_head("w", w, "(..., H, D)");
  problem_.scale = 1;
  w_shape_ = w.shape();
}

void Call::set_dropout(const AttentionOptions& options) {
  const double p = options.dropout;
  if (!(p >= 0 && p <= 1)) check_.refuse("dropout is ", p, ", expected 0 to 1");
  if (p == 0) return;
  if (!options.seed) check_.refuse("seed is missing, expected one because dropout is ", p);
  const KernelFloatMode mode;
  problem_.dropout = {.seed = *options.seed,
                      .threshold = static_cast<int>(std::lround(p * 65536)),
                      .factor = p < 1 ? 1 / (1 - p) : 0};
}

void check_tolerance(const Checker& check, double tolerance) {
  if (!(tolerance >= 0 && tolerance < 1)) {
    check.refuse("tolerance is ", tolerance, ", expected at least 0 and less than 1");
  }
}

void Call::set_tolerance(const AttentionOptions& options) {
  const double tolerance = options.tolerance;
  check_tolerance(check_, tolerance);
  if (tolerance > 0 && (problem_.dropout || problem_.w)) {
    check_.refuse("tolerance is ", tolerance, ", expected 0 with dropout or additive scores");
  }
  problem_.tolerance = tolerance;
  problem_.report = options.report;
}

void Call::set_blocks(const BlockMask& blocks) {
  const Problem& p = problem_;

  const Dims shape = blocks.shape();
  if ((shape[0] > 1 && p.batch != Dims{shape[0]}) || (shape[1] > 1 && shape[1] != p.heads) ||
      shape[2] != p.query_len || shape[3] != p.key_len) {
    check_.refuse("blocks has shape ", shape, ", expected (B, H, Lq, Lk) = ",
                  Dims{p.batch.size() == 1 ? p.batch[0] : 1, p.heads, p.query_len, p.key_len},
                  ", where B and H may be 1");
  }
  problem_.blocks = blocks;
}

void Call::set_positions(const AttentionOptions& options) {
  const auto side = [&](Name name, const std::optional<int64_t>& width) {
    if (width && *width < 0) {
      check_.refuse("the ", name, " side of window is ", *width,
                    ", expected 0 or more, or none for an open side");
    }
    return std::min(width.value_or(open_side), open_side);
  };
  problem_.left = side("left", options.window.left);
  problem_.right = side("right", options.window.right);
  if (options.causal) problem_.right = 0;

  if (const auto* offset = std::get_if<int64_t>(&options.query_offset)) {
    check_.in_range("query_offset", *offset, -max_length, max_length);
    problem_.query_offset = *offset;
  } else if (const auto* view = std::get_if<ConstView>(&options.query_offset)) {
    problem_.query_offsets = per_sequence("query_offset", *view, -max_length, max_length);
  } else if (options.key_lengths && !given_with(&OptionRules::positional, options).empty() &&
             !problem_.ragged() && problem_.query_len != problem_.key_len) {
    check_.refuse("query_offset is missing, expected one because key_lengths with ",
                  problem_.query_len, " queries and ", problem_.key_len,
                  " keys leaves the queries' positions ambiguous: give "
                  "query_offset = key_lengths - ",
                  problem_.query_len,
                  " if they are each sequence's last tokens, or 0 if they are its first");
  }
}

void Call::set_masks(const AttentionOptions& options) {
  const Name dense = problem_.ragged() ? given_with(&OptionRules::dense_only, options) : "";
  if (!dense.empty()) check_.refuse(dense, " was given, expected none for a packed or paged batch");
  if (options.key_lengths) {
    problem_.key_lengths = per_sequence("key_lengths", *options.key_lengths, 0, problem_.key_len);
  }
  if (options.mask) {
    problem_.mask = per_score("mask", *options.mask);
    if (options.mask->dtype() != DType::boolean) {
      check_.refuse<WrongType>("mask has type ", options.mask->dtype(),
                               ", expected bool; give an additive mask as bias");
    }
  }
  if (options.bias) {
    problem_.bias = per_score("bias", *options.bias);
    check_.floating("bias", *options.bias);
    bias_shape_ = options.bias->shape();
  }
}

Input Call::per_sequence(Name name, const ConstView& view, int64_t low, int64_t high) const {
  const Dims& batch = problem_.batch;
  check_.well_formed(name, view);
  check_.integer(name, view);
  // With two batch axes, one axis of integers could mean either.
  if (view.rank() != batch.size() && element_count(view.shape()) != 1) {
    check_.refuse(name, " has shape ", view.shape(), ", expected ", batch,
                  ", the axes before the heads");
  }
  check_.broadcasts(name, view, batch, "the axes before the heads");
  const Input input(view, batch, Axes::none);
  for (int64_t index = 0; check_.on_host() && index < problem_.sequences(); ++index) {
    const int64_t value = input.integer(index, batch);
    if (value < low || value > high) {
      check_.refuse(name, "[", index, "] is ", value, ", expected ", low, " to ", high);
    }
  }
  return input;
}

Input Call::per_head(Name name, const std::optional<ConstView>& view) const {
  if (!view) return {};
  check_.well_formed(name, *view);
  check_.floating(name, *view);
  check_.broadcasts(name, *view, concat(problem_.batch, {problem_.heads}), "(..., H)");
  return {*view, problem_.batch, Axes::head};
}

Input Call::rows_per_head(Name name, const ConstView& view, Name meaning) const {
  check_.well_formed(name, view);
  check_.floating(name, view);
  check_.broadcasts(name, view, concat(problem_.batch, {problem_.heads, view.shape()[-1]}),
                    meaning);
  return {as_one_row(view), problem_.batch, Axes::head_row_column};
}

Input Call::per_score(Name name, const ConstView& view) const {
  const Problem& p = problem_;
  check_.well_formed(name, view);
  check_.broadcasts(name, view, concat(p.batch, {p.heads, p.query_len, p.key_len}),
                    "(..., H, Lq, Lk)");
  return {view, p.batch, Axes::head_row_column};
}

Output Call::output(Name name, const View& view, DType dtype, const Dims& shape, Axes axes) const {
  check_.output(name, view, dtype, shape);
  return {problem_.packed() ? view.transposed(0, 1) : view, problem_.batch, axes};
}

void Call::set_outputs(const View& out, const std::optional<View>& lse,
                       const std::optional<View>& state) {
  const DType dtype = problem_.q.first().dtype;
  const Dims rows = drop_last(out_shape_, 1);
  problem_.out = output("out", out, dtype, out_shape_, Axes::head_row_column);
  if (lse) problem_.lse = output("lse", *lse, sum_type(dtype), rows, Axes::head_row);
  if (state) {
    problem_.state =
        output("state", *state, sum_type(dtype), concat(rows, {2}), Axes::head_row_column);
  }
}

}  // namespace regard
