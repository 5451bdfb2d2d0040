// The feed-forward layers' functions. Each is x times a gate between 0 and 1.
#pragma once

#include "cpu/kernels/along_row.h"
#include "cpu/kernels/math.h"

namespace regard::cpu {

template <class Isa>
struct Gate {
  Vec<Isa> value;
  Vec<Isa> slope;
};

template <class Isa>
REGARD_INLINE Vec<Isa> minus_magnitude(Vec<Isa> x) {
  return from_bits<Isa>(bits_of<Isa>(x) | 0x80000000U);
}

template <class Isa>
REGARD_INLINE Gate<Isa> sigmoid(Vec<Isa> x) {
  const Vec<Isa> small = exp<Isa>(minus_magnitude<Isa>(x));
  const Vec<Isa> high = 1 / (1 + small);
  const Vec<Isa> low = small * high;
  return {x < 0 ? low : high, low * high};
}

template <class Isa, Activation Function>
REGARD_INLINE Gate<Isa> gate(Vec<Isa> x) {
  if constexpr (Function == Activation::gelu) {
    // The normal distribution's tail is e^(-x²/2) · t · P(t) with t = 1 / (1 + 0.28|x|), to 7e-8.
    constexpr float terms[] = {-0.102066919F, 0.374844337F,  -0.213029396F,
                               0.249959382F,  0.0749270756F, 0.115365591F};
    const Vec<Isa> t =
        1 / Isa::fma(minus_magnitude<Isa>(x), Isa::broadcast(-0.28F), Isa::broadcast(1));
    const Vec<Isa> bell = exp<Isa>(x * x * -0.5F);
    const Vec<Isa> tail = bell * t * polynomial<Isa>(t, terms);
    return {x < 0 ? tail : 1 - tail, bell * 0.398942280F};
  } else if constexpr (Function == Activation::gelu_tanh) {
    // (1 + tanh u) / 2 is sigmoid(2u), and 2u = √(8/π) · (x + 0.044715 x³).
    const Vec<Isa> linear = Isa::broadcast(1.59576912F);
    const Vec<Isa> cubic = Isa::broadcast(1.59576912F * 0.044715F);
    const Gate<Isa> outer = sigmoid<Isa>(x * Isa::fma(x * x, cubic, linear));
    return {outer.value, outer.slope * Isa::fma(x * x, 3 * cubic, linear)};
  } else if constexpr (Function == Activation::silu) {
    return sigmoid<Isa>(x);
  } else {
    return {x > 0 ? Isa::broadcast(1) : Vec<Isa>{}, Vec<Isa>{}};
  }
}

/// Calls `visit(at, x, gate)` along a row.
template <class Isa, class Visit>
REGARD_INLINE void along_gates(Activation function, const float* row, int width,
                               const Visit& visit) {
  constexpr int functions = static_cast<int>(Activation::relu) + 1;
  with_constant<functions>(static_cast<int>(function) + 1, [&]<int Number>() {
    along_row<Isa>(width, [=](const auto at) __attribute__((always_inline)) {
      const Vec<Isa> x = at.load(row);
      visit(at, x, gate<Isa, static_cast<Activation>(Number - 1)>(x));
    });
  });
}

template <class Isa>
void activate(Activation function, const float* x, const float* up, int width, float* y) {
  along_gates<Isa>(function, x, width, [=](const auto at, Vec<Isa> input, const Gate<Isa>& open) {
    const Vec<Isa> active = input * open.value;
    at.store(up == nullptr ? active : active * at.load(up), y);
  });
}

template <class Isa>
void activate_backward(Activation function, const float* x, const float* up, int width, float* d,
                       float* d_up) {
  along_gates<Isa>(function, x, width, [=](const auto at, Vec<Isa> input, const Gate<Isa>& open) {
    Vec<Isa> d_active = at.load(d);
    if (up != nullptr) {
      at.store(d_active * input * open.value, d_up);
      d_active *= at.load(up);
    }
    at.store(d_active * Isa::fma(input, open.slope, open.value), d);
  });
}

}  // namespace regard::cpu
