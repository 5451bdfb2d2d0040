// The operators of the domain "regard", which regard.onnx writes. Both take q, k, v, and perhaps
// a bias and a mask.
#include "attention/call.h"
#include "base/os/system.h"
#include "onnx/runtime.h"

namespace regard::onnx {
namespace {

struct Operands {
  ConstView q, k, v;
  AttentionOptions options;
};

/// Axis i of the result is axis `order[i]` of `view`.
template <class AnyView>
AnyView permuted(const AnyView& view, const Dims& order) {
  if (view.rank() != order.size())
    Checker("regard").refuse("an input has shape ", view.shape(), ", expected ", order.size(),
                             " axes");
  Dims shape = order;
  Dims strides = order;
  for (int axis = 0; axis < order.size(); ++axis) {
    shape[axis] = view.shape()[static_cast<int>(order[axis])];
    strides[axis] = view.strides()[static_cast<int>(order[axis])];
  }
  return {view.data(), view.dtype(), shape, strides};
}

/// MatMul, a scale, Add, Softmax and MatMul, with the Transposes around them.
class MatMulAttention {
 public:
  static constexpr const char* name = "MatMulAttention";

  MatMulAttention(const Runtime& runtime, const void* info)
      : q_perm_(order(runtime, info, "q_perm")),
        k_perm_(order(runtime, info, "k_perm")),
        v_perm_(order(runtime, info, "v_perm")),
        out_perm_(order(runtime, info, "out_perm")) {}

  /// MatMul and Add broadcast over every axis, so the heads count as part of the batch.
  template <class MakeOutput>
  View arrange(Operands& operands, const MakeOutput& make_output) const {
    auto& [q, k, v, options] = operands;
    q = with_one_head(permuted(q, q_perm_));
    k = with_one_head(permuted(k, k_perm_).transposed(-1, -2));
    v = with_one_head(permuted(v, v_perm_));
    if (options.bias && options.bias->rank() >= 2) {
      options.bias = with_one_head(*options.bias);
      q = widened(q, concat(drop_last(options.bias->shape(), 1), {1}));
    }
    const Dims shape = Call(Checker(name), {.q = q, .k = k, .v = v}, {}).out_shape();
    const Dims matrices = concat(drop_last(shape, 3), {shape[-2], shape[-1]});
    Dims back = out_perm_;
    for (int axis = 0; axis < back.size(); ++axis) back[static_cast<int>(out_perm_[axis])] = axis;
    const View out =
        make_output(permuted(View(nullptr, DType::float32, matrices), out_perm_).shape());
    return with_one_head(permuted(out, back));
  }

 private:
  static Dims order(const Runtime& runtime, const void* info, const char* attribute) {
    const Dims axes = runtime.integers(info, attribute);
    for (int64_t axis = 0; axis < std::max(axes.size(), 2); ++axis) {
      if (std::ranges::count(axes, axis) != 1)
        Checker(name).refuse(attribute, " is ", axes, ", expected an order of two axes or more");
    }
    return axes;
  }

  template <class AnyView>
  static AnyView with_one_head(const AnyView& view) {
    const auto inserted = [](const Dims& dims) {
      return concat(drop_last(dims, 2), {1, dims[-2], dims[-1]});
    };
    return {view.data(), view.dtype(), inserted(view.shape()), inserted(view.strides())};
  }

  /// `view` broadcast against `other`, in the axes where it has a size of 1 or none.
  static ConstView widened(const ConstView& view, const Dims& other) {
    const Dims missing = drop_last(other, view.rank());
    Dims shape = concat(missing, view.shape());
    Dims strides = concat(missing, view.strides());
    for (int axis = -other.size(); axis < 0; ++axis) {
      if (-axis <= view.rank() && shape[axis] != 1) continue;
      shape[axis] = other[axis];
      strides[axis] = 0;
    }
    return {view.data(), view.dtype(), shape, strides};
  }

  Dims q_perm_, k_perm_, v_perm_, out_perm_;
};

/// What the fused operators have in common. Inputs are (B, H, L, D), or (B, L, H · D).
class FusedAttention {
 public:
  static constexpr const char* name = "Attention";

  FusedAttention(const Runtime& runtime, const void* info)
      : heads_(runtime.integer(info, "heads")),
        kv_heads_(runtime.integer(info, "kv_heads")),
        causal_(runtime.integer(info, "causal") != 0),
        pads_mask_(runtime.integer(info, "pads_mask") != 0),
        softcap_(runtime.real(info, "softcap")) {}

  template <class MakeOutput>
  View arrange(Operands& operands, const MakeOutput& make_output) const {
    auto& [q, k, v, options] = operands;
    const bool joined = q.rank() == 3;
    q = split(q, heads_);
    k = split(k, kv_heads_);
    v = split(v, kv_heads_);
    if (const auto& mask = options.mask ? options.mask : options.bias;
        pads_mask_ && mask && mask->rank() > 0) {
      k = first_rows(k, mask->shape()[-1]);
      v = first_rows(v, mask->shape()[-1]);
    }
    options.causal = causal_;
    options.query_offset = 0;
    if (options.scale == 0) options.scale.reset();
    if (softcap_ != 0) options.softcap = softcap_;
    const Dims shape = Call(Checker(name), {.q = q, .k = k, .v = v}, {}).out_shape();
    return split(make_output(joined ? Dims{shape[0], shape[2], shape[1] * shape[3]} : shape),
                 shape[1]);
  }

 private:
  template <class AnyView>
  static AnyView split(const AnyView& view, int64_t heads) {
    if (view.rank() == 4) return view;
    const Dims& shape = view.shape();
    if (view.rank() != 3 || heads < 1 || shape[2] % heads != 0)
      Checker(name).refuse("an input has shape ", shape, ", expected (B, H, L, D) or (B, L, ",
                           heads, " · D)");
    return AnyView(view.data(), view.dtype(), {shape[0], shape[1], heads, shape[2] / heads})
        .transposed(1, 2);
  }

  static ConstView first_rows(const ConstView& view, int64_t count) {
    Dims shape = view.shape();
    shape[2] = std::min(shape[2], count);
    return {view.data(), view.dtype(), shape, view.strides()};
  }

  int64_t heads_;
  int64_t kv_heads_;
  bool causal_;
  bool pads_mask_;  // Whether a mask that is too short hides the other keys.
  float softcap_;
};

template <class Form>
class Kernel {
 public:
  Kernel(const Runtime& runtime, const void* info)
      : runtime_(runtime), form_(runtime, info), scale_(runtime.real(info, "scale")) {
    const int64_t threads = runtime.integer(info, "threads");
    Checker(Form::name).in_range("threads", threads, 0, max_threads);
    threads_ = threads == 0 ? usable_cpus() : static_cast<int>(threads);
  }

  Status compute(void* context) const {
    return runtime_.guarded([&] {
      const auto floats = [&](std::size_t index) {
        return runtime_.input(context, index, DType::float32);
      };
      SessionThreads threads(runtime_, context, threads_);
      Operands operands{floats(0).value(),
                        floats(1).value(),
                        floats(2).value(),
                        {.scale = scale_,
                         .mask = runtime_.input(context, 4, DType::boolean),
                         .bias = floats(3),
                         .executor = &threads}};
      const View out = form_.arrange(
          operands, [&](const Dims& shape) { return runtime_.output(context, shape); });
      attention(operands.q, operands.k, operands.v, out, operands.options);
    });
  }

 private:
  Runtime runtime_;
  Form form_;
  float scale_;
  int threads_;
};

template <class Form>
constexpr CustomOp custom_op{
    .name = [](const CustomOp*) { return Form::name; },
    .provider = [](const CustomOp*) { return "CPUExecutionProvider"; },
    .input_type = [](const CustomOp*,
                     std::size_t index) { return index == 4 ? bool_element : float_element; },
    .input_count = [](const CustomOp*) { return std::size_t{5}; },
    .output_type = [](const CustomOp*, std::size_t) { return float_element; },
    .output_count = [](const CustomOp*) { return std::size_t{1}; },
    .destroy = [](void* kernel) { delete static_cast<Kernel<Form>*>(kernel); },
    .input_is_optional = [](const CustomOp*, std::size_t index) { return index >= 3 ? 1 : 0; },
    .output_is_optional = [](const CustomOp*, std::size_t) { return 0; },
    .input_memory = [](const CustomOp*, std::size_t) { return 0; },
    .create =
        [](const CustomOp*, const Function* api, const void* info, void** kernel) {
          const Runtime runtime(api);
          return runtime.guarded([&] { *kernel = new Kernel<Form>(runtime, info); });
        },
    .compute = [](void* kernel,
                  void* context) { return static_cast<Kernel<Form>*>(kernel)->compute(context); },
    .first_version = [](const CustomOp*) { return 1; },
    .last_version = [](const CustomOp*) { return INT32_MAX; }};

constexpr CustomOp operators[] = {custom_op<MatMulAttention>, custom_op<FusedAttention>};

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): the runtime looks for this name.
extern "C" [[gnu::visibility("default")]] Status RegisterCustomOps(void* options,
                                                                   const ApiBase* base) {
  const Function* api = base->get_api(api_version);
  const Runtime runtime(api != nullptr ? api : base->get_api(1));
  return runtime.guarded([&] {
    if (api == nullptr)
      Checker("regard").refuse("this ONNX Runtime is too old, expected 1.17 or later");
    static void* const domain = runtime.make_domain("regard", operators);
    runtime.add_domain(options, domain);
  });
}

}  // namespace regard::onnx
