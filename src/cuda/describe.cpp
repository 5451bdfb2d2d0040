#include "cuda/describe.h"

namespace regard::cuda {
namespace {

/// With room for the last tile, and for the kernels' 32-bit sums of positions.
constexpr int64_t longest_on_gpu = int64_t{1} << 30;
constexpr int64_t most_heads_on_gpu = 65535;

class Describer {
 public:
  using Name = Checker::Name;

  Describer(const Checker& check, const Dims& batch) : check_(check), axis_(batch.size() - 1) {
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
  int axis_;
  bool aligned_ = true;
};

void check_coverage(const Checker& check, const Problem& p) {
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
  check.in_range("on a GPU, the length of q", p.query_len, 0, longest_on_gpu);
  check.in_range("on a GPU, the length of k", p.key_len, 0, longest_on_gpu);
}

void describe_pages(const Checker& check, const KeyPages& pages, Job& job, Describer& all) {
  const Dims count{pages.k.shape()[0]};
  const Describer by_page(check, count);
  check.in_range("on a GPU, the number of pages", count[0], 0, longest_on_gpu);
  check.in_range("on a GPU, the page size", pages.k.shape()[2], 1, longest_on_gpu);
  job.k =
      all.rows("k", by_page.any("k", Input(pages.k, count, Axes::head_row_column)), job.head_dim);
  job.v =
      all.rows("v", by_page.any("v", Input(pages.v, count, Axes::head_row_column)), job.value_dim);
  job.page_table = all.any("table", Input(pages.table, {job.sequences}, Axes::head));
  job.page_lengths = all.any("lengths", Input(pages.lengths, {job.sequences}, Axes::none));
  job.pages = static_cast<int>(count[0]);
  job.page_size = static_cast<int>(pages.k.shape()[2]);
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
    return view && element_count(view->shape()) > 0 ? all.any(name, Output(*view, p.batch, axes))
                                                    : Array{};
  };
  job.d_bias = sum("the gradient of bias", d.d_bias, Axes::head_row_column);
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

}  // namespace regard::cuda
