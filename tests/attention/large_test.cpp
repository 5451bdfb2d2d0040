// Offsets past 2³¹ elements. The buffers are reserved, and only the rows in use are ever touched.
#include <sys/mman.h>

#include "base/elements.h"
#include "regard/regard.h"
#include "support/case.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(LargeBuffers);

/// A copy of a tensor (B, H, L, width) in which one axis spans more than 2³¹ elements.
class Spread {
 public:
  Spread(const Tensor& tensor, int axis) : shape_(tensor.shape()), dtype_(tensor.dtype()) {
    strides_ = detail::row_major_strides(shape_);
    strides_[axis] = ceil_div((int64_t{1} << 31) + 1, std::max<int64_t>(shape_[axis] - 1, 1));
    bytes_ = (strides_[axis] * (shape_[axis] - 1) + element_count(shape_)) * size_of(dtype_);
    data_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_NOHUGEPAGE
    madvise(data_, bytes_, MADV_NOHUGEPAGE);
#endif
    for (int64_t at = 0; const double value : tensor.values())
      write_real(address(at++), dtype_, value);
  }
  Spread(const Spread&) = delete;
  Spread& operator=(const Spread&) = delete;
  ~Spread() { munmap(data_, bytes_); }

  View view() const { return {data_, dtype_, shape_, strides_}; }
  Values values() const {
    Values all(element_count(shape_));
    for (int64_t at = 0; double& value : all) value = read_real<double>(address(at++), dtype_);
    return all;
  }

 private:
  std::byte* address(int64_t at) const {
    return static_cast<std::byte*>(data_) + offset_of(at, shape_, strides_) * size_of(dtype_);
  }

  Dims shape_;
  DType dtype_;
  Dims strides_;
  int64_t bytes_;
  void* data_;
};

TEST_P(LargeBuffers, GiveTheBitsOfCompactOnes) {
  for (int axis = 0; axis < 4; ++axis) {
    for (const int64_t queries : {2, 40}) {
      Random random(axis);
      Case call = normal_inputs(random, {2, 2, 2, queries, 70, 16}, DType::float16);
      call.bias = Tensor(DType::float16, {2, 2, queries, 70}, [&] { return random.normal(); });
      call.add_normal_gradients(random);
      const Result expected = call.run();

      const Spread q(call.q, axis), k(call.k, axis), v(call.v, axis), bias(*call.bias, axis);
      const Spread out(call.q, axis), d_out(*call.d_out, axis), d_q(call.q, axis),
          d_k(call.k, axis);
      const Tensor state(DType::float32, {2, 2, queries, 2});
      const AttentionOptions options{.bias = bias.view(), .state = state};
      attention(q.view(), k.view(), v.view(), out.view(), options);
      attention_backward(q.view(), k.view(), v.view(), {out.view(), state, d_out.view()},
                         {.q = d_q.view(), .k = d_k.view()}, options);
      ASSERT_TRUE(same_bits({.out = out.values(), .d_q = d_q.values(), .d_k = d_k.values()},
                            {.out = expected.out, .d_q = expected.d_q, .d_k = expected.d_k}))
          << "axis " << axis;
    }
  }
}

}  // namespace
}  // namespace regard::test
