// Separate against shared projections for queries and keys. Each token must name the one before it,
// with no mask. A shared projection makes the scores symmetric, and the task is not.
#include "network.h"

namespace experiments {
namespace {

constexpr int64_t width = 32;

/// x + attention(x), with one head.
class Projected final : public Mixer {
 public:
  Projected(bool shared, Random& random)
      : query_({width, width, false}, random),
        layers_{query_, shared ? query_ : regard::Linear({width, width, false}, random),
                regard::Linear({width, width, false}, random)} {}

  void forward(Array& x, regard::Tape& tape) override {
    for (int which = 0; which < 3; ++which) {
      qkv_[which] = Array(x.shape);
      layers_[which].forward(x, qkv_[which], {.tape = &tape});
    }
    out_ = Array(x.shape);
    state_ = Array({x.shape[0], 1, x.shape[1], 2});
    regard::attention(qkv_[0].heads(1), qkv_[1].heads(1), qkv_[2].heads(1), out_.heads(1),
                      {.state = state_});
    x += out_;
  }

  void backward(Array& d, regard::Tape& tape) override {
    Array d_qkv[] = {Array(d.shape), Array(d.shape), Array(d.shape)};
    regard::attention_backward(
        qkv_[0].heads(1), qkv_[1].heads(1), qkv_[2].heads(1),
        {.out = out_.heads(1), .state = state_, .d_out = d.heads(1)},
        {.q = d_qkv[0].heads(1), .k = d_qkv[1].heads(1), .v = d_qkv[2].heads(1)});
    for (int which = 2; which >= 0; --which) {
      layers_[which].backward(tape, d_qkv[which], {.d_x = d_qkv[which]});
      d += d_qkv[which];
    }
  }

  void add_parameters(regard::AdamW& optimiser) const override {
    for (const regard::Linear& layer : layers_) optimiser.add(layer.parameters());
  }

 private:
  regard::Linear query_;
  regard::Linear layers_[3];
  Array qkv_[3];
  Array out_;
  Array state_;
};

void measure(Study& study, bool shared, int seed) {
  Random random(seed);
  Network network({.vocabulary = previous_token_symbols,
                   .width = width,
                   .positions = regard::Positions::learned,
                   .max_length = 16},
                  previous_token_symbols, random);
  network.add<Projected>(shared, random);
  const int64_t steps = 100;
  for (int64_t done = 0; done <= 8 * steps; done += steps) {
    study.record({"accuracy", "steps", shared ? "shared" : "separate", static_cast<double>(done)},
                 seed, network.accuracy(previous_token_task, random));
    network.train(previous_token_task, random, steps, 3e-3);
  }
}

}  // namespace

const char* const study_name = "projections";

void run(Study& study) {
  for (const bool shared : {false, true}) {
    study.for_each_seed([=, &study](int seed) { measure(study, shared, seed); });
  }
}

void check(Study& study) {
  const double shared = study.mean("accuracy", "shared", 800);
  study.claim("Separate projections learn the task.",
              study.mean("accuracy", "separate", 800) > 0.99);
  study.claim("A shared one stalls near 90%.", shared > 0.8 && shared < 0.96);
}

}  // namespace experiments
