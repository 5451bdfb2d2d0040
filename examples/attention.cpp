#include <regard/regard.h>

#include <cstdio>
#include <vector>

int main() {
  // 8 query heads share 2 KV heads. With q = k = 0, an output is the mean of the values in sight.
  const std::int64_t length = 1024;
  const std::int64_t size = 64;
  const std::vector<float> q(8 * length * size);
  const std::vector<float> k(2 * length * size);
  std::vector<float> v(k.size());
  std::vector<float> out(q.size());
  for (std::size_t i = 0; i < v.size(); ++i) v[i] = static_cast<float>(i / size % length);

  regard::attention({q.data(), {8, length, size}}, {k.data(), {2, length, size}},
                    {v.data(), {2, length, size}}, {out.data(), {8, length, size}},
                    {.causal = true, .window = {.left = 511}});
  std::printf("mean of 512..1023: %.1f, on %s\n", out.back(), regard::cpu_info().isa.c_str());
}
