// One multi-head layer: on a whole sequence, and then a token at a time through a cache.
#include <regard/regard.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

int main() {
  constexpr std::int64_t length = 10;
  constexpr std::int64_t width = 64;
  std::mt19937_64 random(1);
  const regard::MultiHeadAttention layer(
      {.width = width, .heads = 4, .kv_heads = 2, .causal = true, .rotary = regard::Rotary{}},
      random);

  std::vector<float> x(length * width);
  std::ranges::generate(x, [&] { return std::normal_distribution<float>()(random); });
  std::vector<float> y(x.size());
  layer.forward({x.data(), {length, width}}, {y.data(), {length, width}});

  regard::KVCache cache({.layers = 1, .kv_heads = 2, .head_dim = 16});
  const std::int64_t sequences[] = {cache.new_sequence()};
  std::vector<float> last(width);
  for (std::int64_t token = 0; token < length; ++token) {
    layer.forward({&x[token * width], {1, width}}, {last.data(), {1, width}},
                  {.cache = &cache, .sequences = sequences});
  }
  std::printf("The two differ by %.4f\n", std::abs(last.back() - y.back()));
}
