// Time and memory against length, for one head of size 64.
#include <malloc.h>

#include "network.h"

namespace experiments {
namespace {

constexpr int64_t head_dim = 64;

double allocated_megabytes() {
  const struct mallinfo2 info = mallinfo2();
  return static_cast<double>(info.uordblks + info.hblkhd) / 1e6;
}

/// The memory is all that is allocated at the end of a call: inputs, output and working space.
void measure(Study& study, const std::string& kind, int64_t length, int seed) {
  Random random(seed);
  Array q({length, head_dim});
  for (float& value : q.values) value = static_cast<float>(normal(random));
  const Array k = q;
  const Array v = q;
  Array out(q.shape);
  double megabytes = 0;
  const auto tiled = [&] {
    const regard::Window window = kind == "full" ? regard::Window{} : regard::Window{128, 127};
    regard::attention(q, k, v, out, {.window = window});
    megabytes = allocated_megabytes();
  };
  const auto stored = [&] {
    const regard::Linear values({.inputs = length, .outputs = head_dim, .bias = false}, random);
    values.parameter("weight").assign(regard::ConstView(v).transposed(0, 1));
    Array weights({length, length});
    regard::attention_weights(q, k, weights);
    values.forward(weights, out);
    megabytes = allocated_megabytes();
  };
  const double time = kind == "matrix stored" ? milliseconds(stored) : milliseconds(tiled);
  study.record({"ms", "length", kind, static_cast<double>(length)}, seed, time);
  study.record({"MB", "length", kind, static_cast<double>(length)}, seed, megabytes);
}

}  // namespace

const char* const study_name = "length";

void run(Study& study) {
  for (const char* kind : {"window of 256", "full", "matrix stored"}) {
    for (int64_t length = 512; length <= std::max<int64_t>(study.amount(16384), 512); length *= 2) {
      for (int seed = 1; seed <= study.seeds(); ++seed) measure(study, kind, length, seed);
    }
  }
}

}  // namespace experiments
