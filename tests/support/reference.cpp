#include "support/reference.h"

#include <algorithm>
#include <cmath>

#include "base/elements.h"

namespace regard::test {
namespace {

constexpr double hidden = -infinity<double>;

/// One query head of one sequence.
class Head {
 public:
  Head(const Case& call, DType precision, int64_t sequence, int64_t head)
      : call_(call),
        n_(call.sizes()),
        precision_(precision),
        b_(sequence),
        h_(head),
        kv_head_(head / (n_.heads / n_.kv_heads)),
        q_(matrix(call.q, head)),
        k_(matrix(call.k, kv_head_)),
        v_(matrix(call.v, kv_head_)) {
    for (int64_t d = 0; call.w && d < n_.head_dim; ++d) w_.push_back(call.w->at({b_, h_, d}));
  }

  void attend(int64_t i, Result& result) {
    const double sink = call_.sinks ? call_.sinks->at({b_, h_}) : hidden;
    Values scores(n_.key_len);
    double top = sink;
    for (int64_t j = 0; j < n_.key_len; ++j) {
      scores[j] = visible(i, j) ? score(i, j) : hidden;
      top = std::max(top, scores[j]);
    }
    const auto exp = [&](double s) { return s == hidden ? 0 : summed(std::exp(summed(s - top))); };
    double total = exp(sink);
    for (const double s : scores) total = summed(total + exp(s));

    keys_.clear();
    Values out(n_.value_dim);
    for (int64_t j = 0; j < n_.key_len; ++j) {
      if (scores[j] == hidden) continue;
      keys_.push_back({.j = j, .weight = held(exp(scores[j]) / total), .kept = kept(i, j)});
      const double weight = held(keys_.back().weight * keys_.back().kept);
      for (int64_t d = 0; d < n_.value_dim; ++d) {
        out[d] = summed(out[d] + weight * v_[j * n_.value_dim + d]);
      }
    }
    sink_weight_ = sink == hidden ? 0 : held(exp(sink) / total);
    for (const double value : out) result.out.push_back(held(value));
    result.lse.push_back(summed(top + summed(std::log(total))));
  }

  /// Adds the gradients of the row that was attended last.
  void differentiate(int64_t i, Result& result) const {
    const int64_t first_key = (b_ * n_.kv_heads + kv_head_) * n_.key_len;
    Values d_out;
    for (int64_t d = 0; d < n_.value_dim; ++d) d_out.push_back(call_.d_out->at({b_, h_, i, d}));
    Values d_weights;
    double mean = 0;
    for (const auto& [j, weight, kept] : keys_) {
      double dot = 0;
      const double dropped = held(weight * kept);
      for (int64_t d = 0; d < n_.value_dim; ++d) {
        dot = summed(dot + d_out[d] * v_[j * n_.value_dim + d]);
        add(result.d_v[(first_key + j) * n_.value_dim + d], dropped * d_out[d]);
      }
      d_weights.push_back(held(held(dot) * kept));
      mean = summed(mean + weight * d_weights.back());
    }
    if (call_.d_lse) mean = summed(mean - call_.d_lse->at({b_, h_, i}));
    if (call_.sinks) result.d_sinks[call_.sinks->flat_index({b_, h_})] -= held(sink_weight_ * mean);

    for (std::size_t index = 0; index < keys_.size(); ++index) {
      const int64_t j = keys_[index].j;
      double d_score = held(keys_[index].weight * summed(d_weights[index] - mean));
      if (call_.bias) result.d_bias[call_.bias->flat_index({b_, h_, i, j})] += d_score;
      if (call_.relative_bias)
        result.d_relative_bias[call_.relative_bias->flat_index(relative_entry(i, j))] += d_score;
      if (call_.softcap) d_score = held(d_score * (1 - std::pow(capped(i, j), 2)));
      differentiate_product(i, j, d_score,
                            &result.d_q[((b_ * n_.heads + h_) * n_.query_len + i) * n_.head_dim],
                            &result.d_k[(first_key + j) * n_.head_dim], result.d_w);
    }
  }

 private:
  struct Key {
    int64_t j;
    double weight;
    double kept;  // Dropout's factor, or 0.
  };

  Values matrix(const Tensor& tensor, int64_t head) const {
    return tensor.narrowed(0, tensor.shape()[0] == 1 ? 0 : b_, 1).narrowed(1, head, 1).values();
  }
  double held(double value) const { return rounded(value, precision_); }
  double summed(double value) const {
    return precision_ == DType::float64 ? value : static_cast<float>(value);
  }
  void add(double& sum, double term) const { sum = summed(sum + term); }

  int64_t position(int64_t i) const {
    return i + (call_.query_offset ? static_cast<int64_t>(call_.query_offset->at({b_}))
                                   : n_.key_len - n_.query_len);
  }

  Dims relative_entry(int64_t i, int64_t j) const {
    const int64_t radius = call_.relative_bias->shape()[-1] / 2;
    return {b_, h_, radius + std::clamp(j - position(i), -radius, radius)};
  }

  bool visible(int64_t i, int64_t j) const {
    const int64_t p = position(i);
    return (!call_.causal || j <= p) && (!call_.window.left || p - j <= *call_.window.left) &&
           (!call_.window.right || j - p <= *call_.window.right) &&
           (!call_.key_lengths || static_cast<double>(j) < call_.key_lengths->at({b_})) &&
           (!call_.mask || call_.mask->at({b_, h_, i, j}) != 0) &&
           (!call_.bias || call_.bias->at({b_, h_, i, j}) != hidden);
  }

  double scale() const { return summed(call_.scale.value_or(1 / std::sqrt(n_.head_dim))); }

  double product(int64_t i, int64_t j) const {
    double s = 0;
    for (int64_t d = 0; d < n_.head_dim; ++d) {
      const double q = q_[i * n_.head_dim + d];
      const double k = k_[j * n_.head_dim + d];
      add(s, call_.w ? w_[d] * held(std::tanh(held(q + k))) : q * k);
    }
    return call_.w ? held(s) : held(held(s) * scale());
  }

  void differentiate_product(int64_t i, int64_t j, double d_score, double* d_q, double* d_k,
                             Values& d_w) const {
    const double scaled = held(d_score * scale());
    for (int64_t d = 0; d < n_.head_dim; ++d) {
      const double q = q_[i * n_.head_dim + d];
      const double k = k_[j * n_.head_dim + d];
      if (call_.w) {
        const double t = held(std::tanh(held(q + k)));
        const double d_sum = held(held(d_score * w_[d]) * (1 - t * t));
        add(d_q[d], d_sum);
        add(d_k[d], d_sum);
        d_w[call_.w->flat_index({b_, h_, d})] += d_score * t;
      } else {
        add(d_q[d], scaled * k);
        add(d_k[d], scaled * q);
      }
    }
  }

  double capped(int64_t i, int64_t j) const {
    return held(std::tanh(held(product(i, j) / *call_.softcap)));
  }

  double score(int64_t i, int64_t j) const {
    double s = call_.softcap ? held(*call_.softcap * capped(i, j)) : product(i, j);
    if (call_.bias) s = held(s + call_.bias->at({b_, h_, i, j}));
    if (call_.relative_bias) s = held(s + call_.relative_bias->at(relative_entry(i, j)));
    if (call_.alibi_slopes) {
      s = held(s - held(call_.alibi_slopes->at({b_, h_}) *
                        static_cast<double>(std::abs(position(i) - j))));
    }
    return s;
  }

  double kept(int64_t i, int64_t j) const {
    if (call_.dropout == 0) return 1;
    const auto word = [](int64_t value) { return static_cast<std::uint32_t>(value); };
    const std::uint32_t bits =
        philox({word(j / 8), word(i), word(h_), word(b_)}, call_.seed)[j % 8 / 2];
    return (bits >> (j % 2 * 16) & 0xffff) < std::round(call_.dropout * 65536)
               ? 0
               : 1 / (1 - call_.dropout);
  }

  const Case& call_;
  Sizes n_;
  DType precision_;
  int64_t b_, h_, kv_head_;
  Values q_, k_, v_, w_;
  std::vector<Key> keys_;  // Those that the last row sees.
  double sink_weight_ = 0;
};

}  // namespace

std::array<std::uint32_t, 4> philox(std::array<std::uint32_t, 4> counter, std::uint64_t key) {
  std::array<std::uint32_t, 2> keys{static_cast<std::uint32_t>(key),
                                    static_cast<std::uint32_t>(key >> 32)};
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * counter[0];
    const std::uint64_t second = std::uint64_t{0xCD9E8D57} * counter[2];
    counter = {static_cast<std::uint32_t>(second >> 32) ^ counter[1] ^ keys[0],
               static_cast<std::uint32_t>(second),
               static_cast<std::uint32_t>(first >> 32) ^ counter[3] ^ keys[1],
               static_cast<std::uint32_t>(first)};
    keys = {keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85};
  }
  return counter;
}

Result reference(const Case& call, DType precision) {
  const Sizes n = call.sizes();
  Result result;
  if (call.d_out) {
    result.d_q.resize(n.batch * n.heads * n.query_len * n.head_dim);
    result.d_k.resize(n.batch * n.kv_heads * n.key_len * n.head_dim);
    result.d_v.resize(n.batch * n.kv_heads * n.key_len * n.value_dim);
    if (call.bias) result.d_bias.resize(element_count(call.bias->shape()));
    if (call.sinks) result.d_sinks.resize(element_count(call.sinks->shape()));
    if (call.relative_bias)
      result.d_relative_bias.resize(element_count(call.relative_bias->shape()));
    if (call.w) result.d_w.resize(element_count(call.w->shape()));
  }
  for (int64_t b = 0; b < n.batch; ++b) {
    for (int64_t h = 0; h < n.heads; ++h) {
      Head head(call, precision, b, h);
      for (int64_t i = 0; i < n.query_len; ++i) {
        head.attend(i, result);
        if (call.d_out) head.differentiate(i, result);
      }
    }
  }
  for (const auto& [name, field] : Result::fields) {
    for (double& value : result.*field) {
      value = precision == DType::float64 ? value : rounded(value, call.type_of(field));
    }
  }
  return result;
}

}  // namespace regard::test
