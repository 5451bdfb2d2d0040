// A call of attention with the arrays that it needs: built by hand, or drawn from a seed.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <ostream>

#include "regard/attention.h"
#include "support/tensor.h"

namespace regard::test {

struct Sizes {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t query_len = 1;
  int64_t key_len = 1;
  int64_t head_dim = 8;
  int64_t value_dim = head_dim;
};

/// Row-major, and widened to float64.
struct Result {
  Values out{}, lse{}, d_q{}, d_k{}, d_v{}, d_bias{}, d_sinks{}, d_w{}, d_relative_bias{};

  using Field = Values Result::*;
  static constexpr std::pair<const char*, Field> fields[] = {
      {"out", &Result::out},
      {"lse", &Result::lse},
      {"d_q", &Result::d_q},
      {"d_k", &Result::d_k},
      {"d_v", &Result::d_v},
      {"d_bias", &Result::d_bias},
      {"d_sinks", &Result::d_sinks},
      {"d_w", &Result::d_w},
      {"d_relative_bias", &Result::d_relative_bias}};

  void append(const Result& more);
};

testing::AssertionResult same_bits(const Result& first, const Result& second);

/// q, k and v are (B, heads, length, size).
struct Case {
  Tensor q, k, v;
  std::optional<double> scale{};
  bool causal = false;
  Window window{};
  std::optional<Tensor> query_offset{}, key_lengths{}, mask{}, bias{};
  std::optional<BlockMask> blocks{};
  std::optional<double> softcap{};
  std::optional<Tensor> alibi_slopes{}, relative_bias{}, sinks{};
  double dropout = 0;
  std::uint64_t seed = 0;
  double tolerance = 0;
  Precision precision = Precision::exact;
  SkipReport* report = nullptr;
  std::optional<Tensor> w{};               // Makes the scores additive.
  std::optional<Tensor> d_out{}, d_lse{};  // With `d_out`, the backward pass runs too.

  void add_normal_gradients(Random& random);
  void add_relative_bias(Random& random);
  DType type_of(Result::Field field) const;
  Sizes sizes() const;
  AttentionOptions options(int device = host_device) const;
  /// With `layout`, the outputs are scrambled by it.
  Result run(Executor* executor = nullptr, Random* layout = nullptr) const;
  /// The same call on one sequence of the batch.
  Case only(int64_t sequence) const;
};

std::ostream& operator<<(std::ostream& stream, const Case& call);

Case normal_inputs(Random& random, const Sizes& n, DType dtype = DType::float32);

/// q = k = 0 and v[j] = j + 1, so that an output is the mean of j + 1 over the visible keys.
Case uniform_inputs(const Sizes& n, DType dtype = DType::float32);

/// Random sizes up to `longest`, types, layouts and options.
Case random_case(Random& random, int64_t longest);

/// Random types, layouts and options.
Case random_case(Random& random, const Sizes& sizes);

/// Random sizes, with gradients, and at times dropout or additive scores.
Case random_training_case(Random& random, int64_t longest);

constexpr DType floating_types[] = {DType::float32, DType::bfloat16, DType::float16,
                                    DType::float64};

/// Gives `count` workers a thread each, however few cores there are.
class Threads final : public Executor {
 public:
  explicit Threads(int count) : count_(count) {}
  int worker_count() const override { return count_; }
  void run(int workers, Job job, void* context) override;
  /// The most workers that any job has had.
  int most_used() const { return most_used_; }

 private:
  int count_;
  int most_used_ = 0;
};

/// Each value within `tolerance`; NaN and infinities must match.
testing::AssertionResult near(const Values& actual, const Values& expected,
                              double tolerance = 1e-6);

/// Column 0 of a row-major array with rows of `width`.
Values first_column(const Values& values, int64_t width = Sizes{}.head_dim);

}  // namespace regard::test
