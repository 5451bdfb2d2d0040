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

int64_t longest(const Study& study) {
  return study.quick() ? 2048 : 16384;
}

}  // namespace

const char* const study_name = "length";

void run(Study& study) {
  for (const char* kind : {"window of 256", "full", "matrix stored"}) {
    for (int64_t length = 512; length <= longest(study); length *= 2) {
      for (int seed = 1; seed <= study.seeds(); ++seed) measure(study, kind, length, seed);
    }
  }
}

void check(Study& study) {
  const auto length = static_cast<double>(longest(study));
  // Of the last doubling against the one before: 2 if it is linear, and 4 if quadratic.
  const auto growth = [&](const char* measure, const char* kind) {
    const auto at = [&](double x) { return study.mean(measure, kind, x); };
    return (at(length) - at(length / 2)) / (at(length / 2) - at(length / 4));
  };
  study.claim("Attention takes linear memory, with a window or without.",
              growth("MB", "full") < 2.3 && growth("MB", "window of 256") < 2.3);
  study.control("Storing the matrix takes 4 bytes for each pair.",
                study.mean("MB", "matrix stored", length) > 4e-6 * length * length);
  study.claim_of_time("Full attention takes quadratic time.", growth("ms", "full") > 3);
  study.claim_of_time("A window makes it linear.", growth("ms", "window of 256") < 3);
}

}  // namespace experiments
