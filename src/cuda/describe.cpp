#include "cuda/describe.h"

#include "attention/mask/block_table.h"

namespace regard::cuda {
namespace {

/// With room for the last tile, and for the kernels' 32-bit sums of positions.
constexpr int64_t longest_on_gpu = int64_t{1} << 30;
constexpr int64_t most_heads_on_gpu = 65535;

class Describer {
 public:
  using Name = Checker::Name;

  Describer(const Checker& check, const Dims& batch)
      : check_(check), batch_(batch), axis_(batch.size() - 1) {
    int axes = 0;
    for (int axis = 0; axis < batch.size(); ++axis) {
      if (batch[axis] == 1) continue;
      axis_ = axis;
      if (++axes > 1)
        check.refuse("the axes before the heads are ", batch, ", expected one on a GPU");
    }
  }

  template <class Byte>
  Array any(Name name, const Operand<Byte>& operand) const {
    const Slice<Byte>& first = operand.first();
    if (!first) return {};
    if (first.dtype == DType::float64) {
      check_.refuse<WrongType>(name, " has type float64, expected a smaller one on a GPU");
    }
    if (reinterpret_cast<std::uintptr_t>(first.data) % size_of(first.dtype) != 0) {
      check_.refuse(name, " is not aligned to its elements, expected that on a GPU");
    }
    return {.data = const_cast<std::byte*>(first.data),
            .sequence_stride = axis_ < 0 ? 0 : operand.batch_strides()[axis_],
            .head_stride = first.head_stride,
            .row_stride = first.row_stride,
            .column_stride = first.column_stride,
            .dtype = first.dtype};
  }

  Array any(Name name, const ConstView& view, Axes axes) const {
    return any(name, Input(view, batch_, axes));
  }

  /// An array that goes through tiles.
  Array rows(Name name, const Array& array, int width) {
    if (!array) return array;
    if (width > 1 && array.column_stride != 2) {
      check_.refuse(name, " has a last stride of ", array.column_stride / 2,
                    ", expected 1 on a GPU");
    }
    const auto address = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(array.data));
    aligned_ &=
        (address | array.sequence_stride | array.head_stride | array.row_stride | 2 * width) % 16 ==
        0;
    return array;
  }
  template <class Byte>
  Array rows(Name name, const Operand<Byte>& operand, int width) {
    return rows(name, any(name, operand), width);
  }

  bool aligned() const { return aligned_; }

 private:
  const Checker& check_;
  Dims batch_;
  int axis_;
  bool aligned_ = true;
};

void check_coverage(const Checker& check, const Problem& p) {
  if (p.w) check.refuse("w was given, expected no additive scores on a GPU");
  const DType dtype = p.q.first().dtype;
  if (size_of(dtype) != 2) {
    check.refuse<WrongType>("q has type ", dtype, ", expected bfloat16 or float16 on a GPU");
  }
  if (p.k.first().dtype != dtype) {
    check.refuse<WrongType>("k has type ", p.k.first().dtype, ", expected ", dtype,
                            " like q on a GPU");
  }
  check.in_range("on a GPU, the head size of q", p.head_dim, 1, largest_head_dim);
  check.in_range("on a GPU, the head size of v", p.value_dim, 1, largest_head_dim);
  check.in_range("on a GPU, the number of sequences", p.sequences(), 0, longest_on_gpu);
  check.in_range("on a GPU, the head count of q", std::max(p.heads, p.kv_heads), 0,
                 most_heads_on_gpu);
  check.in_range("on a GPU, the R of relative_bias", std::get<RelativeBias>(p.terms).radius(), 0,
                 longest_on_gpu / 2);
  check.in_range("on a GPU, the length of q", p.query_len, 0, longest_on_gpu);
  check.in_range("on a GPU, the length of k", p.key_len, 0, longest_on_gpu);
}

void describe_pages(const Checker& check, const KeyPages& pages, Job& job, Describer& all) {
  const Dims count{pages.k.shape()[0]};
  const Describer by_page(check, count);
  check.in_range("on a GPU, the number of pages", count[0], 0, longest_on_gpu);
  check.in_range("on a GPU, the page size", pages.k.shape()[2], 1, longest_on_gpu);
  job.k = all.rows("k", by_page.any("k", pages.k, Axes::head_row_column), job.head_dim);
  job.v = all.rows("v", by_page.any("v", pages.v, Axes::head_row_column), job.value_dim);
  job.page_table = all.any("table", pages.table, Axes::head);
  job.page_lengths = all.any("lengths", pages.lengths, Axes::none);
  job.pages = static_cast<int>(count[0]);
  job.page_size = static_cast<int>(pages.k.shape()[2]);
}

Blocks describe_blocks(const Checker& check, const BlockMask& blocks, const Describer& all) {
  constexpr int64_t word = sizeof(int64_t);
  const std::span<const int64_t> table = BlockMaskAccess::table(blocks).all();
  const ConstView words = BlockMaskAccess::copy(blocks);
  check.well_formed("blocks", words);
  std::byte* copy = all.any("blocks", words, Axes::head).data;
  const int64_t head = word * ceil_div(table[BlockTable::queries], BlockTable::side);
  return {.starts = {.data = copy + word * BlockTable::count,
                     .sequence_stride =
                         table[BlockTable::batch] > 1 ? head * table[BlockTable::heads] : 0,
                     .head_stride = table[BlockTable::heads] > 1 ? head : 0,
                     .row_stride = word},
          .runs = reinterpret_cast<const int64_t*>(copy) + table[BlockTable::first_run],
          .patterns = reinterpret_cast<const uint64_t*>(copy) + table[BlockTable::first_pattern]};
}

/// For a kernel that works on each row of `out`.
Job describe_rows(const Checker& check, const View& out, const Describer& all) {
  for (const int64_t size : out.shape())
    check.in_range("on a GPU, an axis of out", size, 0, longest_on_gpu);
  const auto size = [&](int axis) {
    return static_cast<int>(out.rank() < -axis ? 1 : out.shape()[axis]);
  };
  return {.sequences = static_cast<int>(element_count(drop_last(out.shape(), 3))),
          .heads = size(-3),
          .query_len = size(-2),
          .value_dim = size(-1),
          .out = all.any("out", out, Axes::head_row_column)};
}

void describe_options(const Problem& p, Job& job, const Describer& all) {
  job.scale = static_cast<float>(p.scale);
  job.softcap = static_cast<float>(p.softcap.value_or(0));
  job.left = p.left;
  job.right = p.right;
  job.has_query_offset = p.query_offset.has_value();
  job.query_offset = p.query_offset.value_or(0);
  job.query_offsets = all.any("query_offset", p.query_offsets);
  job.key_lengths = all.any("key_lengths", p.key_lengths);
  job.slopes = all.any("alibi_slopes", std::get<Alibi>(p.terms).slopes());
  const auto& relative = std::get<RelativeBias>(p.terms);
  job.relative_bias = all.any("relative_bias", relative.table());
  job.radius = static_cast<int>(relative.radius());
  job.sinks = all.any("sinks", p.sinks);
  job.mask.source = all.any("mask", p.mask);
  job.bias.source = all.any("bias", p.bias);
  if (!p.dropout) return;
  job.drops = true;
  job.seed = p.dropout->seed;
  job.drop_threshold = p.dropout->threshold;
  job.drop_factor = static_cast<float>(p.dropout->factor);
}

void describe_gradients(const Problem& p, const Differentials& d, Job& job, Describer& all) {
  job.is_backward = true;
  job.out = all.rows("out", d.out, p.value_dim);
  job.state = all.any("state", d.state);
  job.d_out = all.rows("d_out", d.d_out, p.value_dim);
  job.d_lse = all.any("d_lse", d.d_lse);
  job.d_q = all.rows("the gradient of q", d.d_q, p.head_dim);
  job.d_k = all.rows("the gradient of k", d.d_k, p.head_dim);
  job.d_v = all.rows("the gradient of v", d.d_v, p.value_dim);
  const auto sum = [&](Checker::Name name, const std::optional<View>& view, Axes axes) {
    return view && element_count(view->shape()) > 0 ? all.any(name, *view, axes) : Array{};
  };
  job.d_bias = sum("the gradient of bias", d.d_bias, Axes::head_row_column);
  job.d_relative_bias =
      sum("the gradient of relative_bias", d.d_relative_bias, Axes::head_row_column);
  job.d_sinks = sum("the gradient of sinks", d.d_sinks, Axes::head);
}

}  // namespace

Job describe(const Checker& check, const Problem& p, const Differentials* differentials) {
  check_coverage(check, p);
  Describer all(check, p.batch);
  Job job{.sequences = static_cast<int>(p.sequences()),
          .heads = static_cast<int>(p.heads),
          .kv_heads = static_cast<int>(p.kv_heads),
          .group = p.kv_heads == 0 ? 0 : static_cast<int>(p.group()),
          .query_len = static_cast<int>(p.query_len),
          .key_len = static_cast<int>(p.key_len),
          .head_dim = p.head_dim,
          .value_dim = p.value_dim};
  job.q = all.rows("q", p.q, p.head_dim);
  if (p.pages != nullptr) {
    describe_pages(check, *p.pages->arrays(), job, all);
  } else {
    job.k = all.rows("k", p.k, p.head_dim);
    job.v = all.rows("v", p.v, p.value_dim);
  }
  job.q_offsets = all.any("q_offsets", p.q_offsets);
  job.k_offsets = all.any("k_offsets", p.k_offsets);
  describe_options(p, job, all);
  if (p.blocks) job.blocks = describe_blocks(check, *p.blocks, all);
  if (differentials != nullptr) {
    describe_gradients(p, *differentials, job, all);
  } else {
    job.out = all.rows("out", p.out, p.value_dim);
    job.lse = all.any("lse", p.lse);
    job.state = all.any("state", p.state);
  }
  job.aligned = all.aligned();
  return job;
}

Job describe_merge(const Checker& check, std::span<const ConstView> outputs,
                   std::span<const ConstView> lses, const View& out, const View& lse) {
  check.in_range("on a GPU, the number of parts", std::ssize(outputs), 1, Merging::most_parts);
  const Describer all(check, drop_last(out.shape(), 3));
  Job job = describe_rows(check, out, all);
  const bool states = lse.rank() == out.rank();
  const Axes axes = states ? Axes::head_row_column : Axes::head_row;
  (states ? job.state : job.lse) = all.any("lse", lse, axes);
  job.merging.parts = static_cast<int>(outputs.size());
  for (int part = 0; part < job.merging.parts; ++part) {
    job.merging.outputs[part] = all.any("outputs", outputs[part], Axes::head_row_column);
    job.merging.lses[part] = all.any("lses", lses[part], axes);
  }
  return job;
}

Job describe_rope(const Checker& check, const ConstView& x, const ConstView& positions,
                  const View& out, const RopeOptions& options, int dims) {
  if (!options.cos) check.refuse("cos and sin are missing, expected them on a GPU");
  const Describer all(check, drop_last(out.shape(), 3));
  Job job = describe_rows(check, out, all);
  job.q = all.any("x", x, Axes::head_row_column);
  job.rotating = {.positions = all.any("positions", positions, Axes::head_row),
                  .cos = all.any("cos", *options.cos, Axes::head_row_column),
                  .sin = all.any("sin", *options.sin, Axes::head_row_column),
                  .table_rows = static_cast<int>(std::min(options.cos->shape()[0], longest_on_gpu)),
                  .pairs = dims / 2,
                  .interleaved = options.interleaved,
                  .inverse = options.inverse};
  return job;
}

}  // namespace regard::cuda
