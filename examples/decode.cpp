// Reads a prompt into a cache, forks it, and decodes one token for both sequences at once.
#include <regard/regard.h>

#include <cstdio>
#include <vector>

int main() {
  regard::KVCache cache({.layers = 1, .kv_heads = 2, .head_dim = 64, .dtype = regard::DType::int8});
  const std::vector<float> ones(std::size_t{2} * 100 * 64, 1);
  const regard::ConstView prompt(ones.data(), {2, 100, 64});
  const regard::ConstView token(ones.data(), {2, 1, 64});

  const std::int64_t first = cache.new_sequence();
  cache.append(first, prompt, prompt);
  const std::vector<std::int64_t> sequences{first, cache.fork(first)};
  for (const std::int64_t sequence : sequences) cache.append(sequence, token, token);

  std::vector<float> out(std::size_t{2} * 8 * 64);
  cache.attend(sequences, {ones.data(), {2, 8, 1, 64}}, {out.data(), {2, 8, 1, 64}});
  std::printf("%g from %lld bytes\n", out[0], static_cast<long long>(cache.bytes_used()));
}
