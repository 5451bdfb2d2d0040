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
                                      const Values& plain, DType dtype) {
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
  return near(actual, exact, 2 * plain_error + 4 * ulp(largest, dtype));
}

void append(Result& all, const Result& more) {
  for (const auto& [name, field] : Result::fields) {
    (all.*field).insert((all.*field).end(), (more.*field).begin(), (more.*field).end());
  }
}

}  // namespace

testing::AssertionResult matches_reference(const Case& call, const Result& actual) {
  return matches_reference(std::span(&call, 1), std::span(&actual, 1));
}

testing::AssertionResult matches_reference(std::span<const Case> calls,
                                           std::span<const Result> results) {
  const Case& call = calls.front();
  Result actual;
  Result exact;
  Result plain;
  for (std::size_t index = 0; index < calls.size(); ++index) {
    append(actual, results[index]);
    append(exact, reference(calls[index]));
    if (call.q.dtype() != DType::float64) append(plain, reference(calls[index], call.q.dtype()));
  }
  for (const auto& [name, field] : Result::fields) {
    // These are sums in float32, but of terms that carry the input type's errors.
    const bool from_terms = field == &Result::d_bias || field == &Result::d_sinks ||
                            field == &Result::d_w || field == &Result::d_relative_bias;
    auto verdict = within_bound(actual.*field, exact.*field, plain.*field,
                                from_terms ? call.q.dtype() : call.type_of(field));
    if (!verdict) return verdict << " in " << name << ", for " << call;
  }
  return testing::AssertionSuccess();
}

}  // namespace regard::test
