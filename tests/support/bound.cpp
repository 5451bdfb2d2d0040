#include "support/bound.h"

#include <algorithm>
#include <cmath>

#include "support/reference.h"

namespace regard::test {
namespace {

double ulp(double value, DType dtype) {
  const int lowest = dtype == DType::float16 ? -14 : -126;
  const int digits = dtype == DType::float32 ? 23 : (dtype == DType::float16 ? 10 : 7);
  return std::ldexp(1.0, std::max(std::ilogb(value), lowest) - digits);
}

testing::AssertionResult within_bound(const Values& actual, const Values& exact,
                                      const Values& plain, DType dtype, double stretch) {
  if (dtype == DType::float64) return near(actual, exact, 1e-12);
  double largest = 0;
  double plain_error = 0;
  for (std::size_t index = 0; index < exact.size(); ++index) {
    if (!std::isfinite(exact[index])) continue;
    largest = std::max(largest, std::abs(exact[index]));
    plain_error = std::max(plain_error, std::abs(plain[index] - exact[index]));
  }
  if (!std::isfinite(plain_error)) {
    return testing::AssertionFailure() << "the plain result overflows";
  }
  return near(actual, exact, stretch * (2 * plain_error + 4 * ulp(largest, dtype)));
}

}  // namespace

testing::AssertionResult matches_reference(const Case& call, const Result& actual, double stretch) {
  const Result exact = reference(call);
  const Result plain = call.q.dtype() == DType::float64 ? exact : reference(call, call.q.dtype());
  for (const auto& [name, field] : Result::fields) {
    // These are sums in float32, but of terms that carry the input type's errors.
    const bool from_terms =
        field == &Result::d_bias || field == &Result::d_sinks || field == &Result::d_w;
    const bool stretches =
        call.q.dtype() == DType::float32 && field != &Result::out && field != &Result::lse;
    auto verdict =
        within_bound(actual.*field, exact.*field, plain.*field,
                     from_terms ? call.q.dtype() : call.type_of(field), stretches ? stretch : 1);
    if (!verdict) return verdict << " in " << name << ", for " << call;
  }
  return testing::AssertionSuccess();
}

}  // namespace regard::test
