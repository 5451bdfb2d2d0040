#include "support/reference.h"

#include <algorithm>
#include <cmath>

#include "base/elements.h"

namespace regard::test {
namespace {

constexpr double hidden = -infinity<double>;

class Reference {
 public:
  Reference(const Case& call, DType precision)
      : call_(call), n_(call.sizes()), precision_(precision), sums_(sum_type(precision)) {}

  Result run() {
    for (b_ = 0; b_ < n_.batch; ++b_) {
      for (h_ = 0; h_ < n_.heads; ++h_) {
        q_ = matrix(call_.q, h_);
        k_ = matrix(call_.k, h_ / (n_.heads / n_.kv_heads));
        v_ = matrix(call_.v, h_ / (n_.heads / n_.kv_heads));
        for (int64_t i = 0; i < n_.query_len; ++i) attend(i);
      }
    }
    return result_;
  }

 private:
  Values matrix(const Tensor& tensor, int64_t head) const {
    return tensor.narrowed(0, tensor.shape()[0] == 1 ? 0 : b_, 1).narrowed(1, head, 1).values();
  }
  double held(double value) const { return rounded(value, precision_); }
  double summed(double value) const {
    return sums_ == DType::float64 ? value : static_cast<float>(value);
  }

  int64_t position(int64_t i) const {
    return i + (call_.query_offset ? static_cast<int64_t>(call_.query_offset->at({b_}))
                                   : n_.key_len - n_.query_len);
  }

  bool visible(int64_t i, int64_t j) const {
    const int64_t p = position(i);
    return (!call_.causal || j <= p) && (!call_.window.left || p - j <= *call_.window.left) &&
           (!call_.window.right || j - p <= *call_.window.right) &&
           (!call_.key_lengths || static_cast<double>(j) < call_.key_lengths->at({b_})) &&
           (!call_.mask || call_.mask->at({b_, h_, i, j}) != 0) &&
           (!call_.bias || call_.bias->at({b_, h_, i, j}) != hidden);
  }

  double score(int64_t i, int64_t j) const {
    double s = 0;
    for (int64_t d = 0; d < n_.head_dim; ++d)
      s = summed(s + q_[i * n_.head_dim + d] * k_[j * n_.head_dim + d]);
    s = held(held(s) * summed(call_.scale.value_or(1 / std::sqrt(n_.head_dim))));
    if (call_.softcap) s = held(*call_.softcap * held(std::tanh(held(s / *call_.softcap))));
    if (call_.bias) s = held(s + call_.bias->at({b_, h_, i, j}));
    if (call_.alibi_slopes) {
      s = held(s - held(call_.alibi_slopes->at({b_, h_}) *
                        static_cast<double>(std::abs(position(i) - j))));
    }
    return s;
  }

  void attend(int64_t i) {
    const double sink = call_.sinks ? call_.sinks->at({b_, h_}) : hidden;
    Values scores(n_.key_len);
    double top = sink;
    for (int64_t j = 0; j < n_.key_len; ++j) {
      scores[j] = visible(i, j) ? score(i, j) : hidden;
      top = std::max(top, scores[j]);
    }
    const auto weight = [&](double s) {
      return s == hidden ? 0 : summed(std::exp(summed(s - top)));
    };
    double total = weight(sink);
    for (const double s : scores) total = summed(total + weight(s));

    Values out(n_.value_dim);
    for (int64_t j = 0; j < n_.key_len; ++j) {
      if (scores[j] == hidden) continue;
      const double p = held(weight(scores[j]) / total);
      for (int64_t d = 0; d < n_.value_dim; ++d)
        out[d] = summed(out[d] + p * v_[j * n_.value_dim + d]);
    }
    for (const double value : out) result_.out.push_back(held(value));
    result_.lse.push_back(summed(top + summed(std::log(total))));
  }

  const Case& call_;
  Sizes n_;
  DType precision_;
  DType sums_;
  int64_t b_ = 0;
  int64_t h_ = 0;
  Values q_, k_, v_;
  Result result_;
};

double ulp(double value, DType dtype) {
  const int lowest = dtype == DType::float16 ? -14 : -126;
  const int digits = dtype == DType::float32 ? 23 : (dtype == DType::float16 ? 10 : 7);
  return std::ldexp(1.0, std::max(std::ilogb(value), lowest) - digits);
}

}  // namespace

Result reference(const Case& call, DType precision) {
  return Reference(call, precision).run();
}

testing::AssertionResult within_bound(const Values& actual, const Values& exact,
                                      const Values& plain, DType dtype) {
  if (dtype == DType::float64) return near(actual, exact, 1e-12);
  double largest = 0;
  double plain_error = 0;
  for (std::size_t index = 0; index < exact.size(); ++index) {
    if (!std::isfinite(exact[index])) continue;
    largest = std::max(largest, std::abs(exact[index]));
    plain_error = std::max(plain_error, std::abs(plain[index] - exact[index]));
  }
  if (!std::isfinite(plain_error))
    return testing::AssertionFailure() << "the plain result overflows";
  return near(actual, exact, 2 * plain_error + 4 * ulp(largest, dtype));
}

testing::AssertionResult matches_reference(const Case& call, const Result& actual) {
  const DType dtype = call.q.dtype();
  const Result exact = reference(call);
  const Result plain = dtype == DType::float64 ? exact : reference(call, dtype);
  if (auto out = within_bound(actual.out, exact.out, plain.out, dtype); !out)
    return out << " in out, for " << call;
  return within_bound(actual.lse, exact.lse, plain.lse, sum_type(dtype)) << " in lse, for " << call;
}

}  // namespace regard::test
