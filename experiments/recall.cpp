// Recall against distance. The first token is one of 8 symbols, noise follows, and the last token
// must name the symbol.
#include <cmath>

#include "network.h"

namespace experiments {
namespace {

constexpr int64_t symbols = 8;
constexpr int64_t batch = 16;

float sigmoid(float x) {
  return 1 / (1 + std::exp(-x));
}

/// Plain: h = tanh(a). Gated: h = z · h + (1 - z) · tanh(a), with z = sigmoid(b + 2), which starts
/// near 0.9. One linear layer makes a and b from the token and the last h.
class Recurrent final : public Mixer {
 public:
  Recurrent(int64_t width, bool gated, Random& random)
      : width_(width),
        outputs_(gated ? 2 * width : width),
        linear_({.inputs = 2 * width, .outputs = outputs_}, random) {}

  void forward(Array& x, regard::Tape& tape) override {
    const int64_t length = x.shape[1];
    steps_.assign(length, Array({batch, outputs_}));
    Array joined({batch, 2 * width_});  // The token, and then h.
    for (int64_t time = 0; time < length; ++time) {
      each_unit(x, time, [&](float& token, int64_t in, int64_t) { joined.values[in] = token; });
      linear_.forward(joined, steps_[time], {.tape = &tape});
      float* const step = steps_[time].values.data();
      each_unit(x, time, [&](float& token, int64_t in, int64_t out) {
        float& h = joined.values[in + width_];
        const float fresh = step[out] = 2 * sigmoid(2 * step[out]) - 1;
        const float z = gated() ? step[out + width_] = sigmoid(step[out + width_] + 2) : 0;
        token = h = z * h + (1 - z) * fresh;
      });
    }
    states_ = x;
  }

  void backward(Array& d, regard::Tape& tape) override {
    Array d_joined({batch, 2 * width_});
    Array kept(d_joined.shape);  // What reaches h through the gate.
    for (int64_t time = d.shape[1] - 1; time >= 0; --time) {
      float* const step = steps_[time].values.data();
      each_unit(d, time, [&](float& d_token, int64_t in, int64_t out) {
        const float d_h = d_token + d_joined.values[in + width_] + kept.values[in];
        const float fresh = step[out];
        const float z = gated() ? step[out + width_] : 0;
        const float before = time == 0 ? 0 : states_.values[&d_token - d.values.data() - width_];
        step[out] = d_h * (1 - z) * (1 - fresh * fresh);
        if (gated()) step[out + width_] = d_h * (before - fresh) * z * (1 - z);
        kept.values[in] = d_h * z;
      });
      linear_.backward(tape, steps_[time], {.d_x = d_joined});
      each_unit(d, time,
                [&](float& d_token, int64_t in, int64_t) { d_token = d_joined.values[in]; });
    }
  }

  void add_parameters(regard::AdamW& optimiser) const override {
    optimiser.add(linear_.parameters());
  }

 private:
  bool gated() const { return outputs_ > width_; }

  /// Calls `visit(element of x, its index among the layer's inputs, and among its outputs)`.
  template <class Visit>
  void each_unit(Array& x, int64_t time, const Visit& visit) const {
    for (int64_t row = 0; row < batch; ++row) {
      float* token = &x.values[(row * x.shape[1] + time) * width_];
      for (int64_t i = 0; i < width_; ++i)
        visit(token[i], 2 * row * width_ + i, row * outputs_ + i);
    }
  }

  int64_t width_;
  int64_t outputs_;
  regard::Linear linear_;
  std::vector<Array> steps_;
  Array states_;
};

Task recall_task(int64_t distance) {
  return [distance](Random& random) {
    Examples examples(batch, distance + 1);
    for (int64_t token = 0; token < std::ssize(examples.ids); ++token) {
      const int64_t time = token % (distance + 1);
      examples.ids[token] = below(random, symbols) + (time == 0 ? 0 : symbols);
      if (time == distance) examples.targets[token] = examples.ids[token - distance];
    }
    return examples;
  };
}

/// The widths give each mixer about 4,200 parameters.
std::unique_ptr<Network> make_network(const std::string& kind, Random& random) {
  const int64_t width = kind == "plain RNN" ? 45 : 32;
  auto network = std::make_unique<Network>(
      regard::EmbeddingOptions{
          .vocabulary = 2 * symbols, .width = width, .scale = std::sqrt(width)},
      symbols, random);
  if (kind == "attention") {
    network->add<Attention>(
        regard::MultiHeadAttentionOptions{.width = width, .heads = 1, .causal = true}, random);
  } else {
    network->add<Recurrent>(width, kind == "gated RNN", random);
  }
  return network;
}

void measure(Study& study, const std::string& kind, int64_t distance, int seed) {
  const auto point = [&](const char* name) {
    return Study::Point{name, "distance", kind, static_cast<double>(distance)};
  };
  const Task task = recall_task(distance);
  Random random(seed);
  const auto fresh = make_network(kind, random);
  const Examples examples = task(random);
  const Array d = fresh->learn(examples, 0);
  const auto size_at = [&](int64_t time) {
    double squares = 0;
    for (int64_t at = 0; at < std::ssize(d.values); ++at) {
      if (at / d.shape[2] % d.shape[1] == time) squares += double{d.values[at]} * d.values[at];
    }
    return std::sqrt(squares);
  };
  study.record(point("gradient at first / last token"), seed, size_at(0) / size_at(distance));
  study.record(point("ms per sequence"), seed,
               milliseconds([&] { fresh->learn(examples, 0); }) / batch);

  // Each gets the best of three learning rates, and is then scored on new examples.
  double best = -1;
  double accuracy = 0;
  for (const double rate : {1e-3, 3e-3, 1e-2}) {
    const auto network = make_network(kind, random);
    network->train(task, random, 500, rate);
    if (const double tried = network->accuracy(task, random); tried > best) {
      best = tried;
      accuracy = network->accuracy(task, random);
    }
  }
  study.record(point("accuracy"), seed, accuracy);
}

}  // namespace

const char* const study_name = "recall";

void run(Study& study) {
  for (const int64_t distance : {128, 64, 32, 16, 8, 4}) {
    if (study.quick() && distance != 4 && distance != 16) continue;
    for (const char* kind : {"plain RNN", "gated RNN", "attention"}) {
      study.for_each_seed([=, &study](int seed) { measure(study, kind, distance, seed); });
    }
  }
}

void check(Study& study) {
  const double far = study.quick() ? 16 : 128;
  const auto accuracy = [&](const char* kind, double x) { return study.mean("accuracy", kind, x); };
  const auto gradient = [&](const char* kind, double x) {
    return study.mean("gradient at first / last token", kind, x);
  };
  study.claim("A plain RNN's gradient has shrunk a millionfold at a distance of 16.",
              gradient("plain RNN", 16) < 1e-6);
  study.claim("It recalls what is near, and from there on it guesses.",
              accuracy("plain RNN", 4) > 0.95 && accuracy("plain RNN", far) < 0.3);
  const double fall = gradient("attention", 4) / gradient("attention", far) / (far / 4);
  study.claim("Attention's gradient falls as 1 / distance.", fall > 0.3 && fall < 3);
  study.claim("Attention and the gated RNN are right at any distance.",
              accuracy("attention", far) > 0.99 && accuracy("gated RNN", far) > 0.99);
  study.claim("The gate slows the gradient's fall.",
              gradient("gated RNN", far) < gradient("gated RNN", 4) &&
                  gradient("gated RNN", far) > 1000 * gradient("plain RNN", far));
  study.claim_of_time("Attention has no advantage in time.",
                      study.mean("ms per sequence", "attention", far) >
                          0.7 * study.mean("ms per sequence", "gated RNN", far));
}

}  // namespace experiments
