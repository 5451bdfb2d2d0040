// The element-wise operations of a score program.
#pragma once

#include "cpu/kernels/math.h"

namespace regard::cpu {

/// out = function(a, b, c), on vectors. Only the first `Count` operands are read.
template <class Isa, int Count, class Function>
[[gnu::noinline]] void map_vectors(const Pass<Real<Isa>>& given, const Function function) {
  const Pass<Real<Isa>> pass = given;  // A copy that the stores cannot alias.
  for (int lane = 0; lane < pass.width; lane += Isa::lanes) {
    for (int key = 0; key < pass.keys; ++key) {
      Vec<Isa> values[3] = {};
      REGARD_UNROLL
      for (int i = 0; i < Count; ++i) {
        values[i] = load<Isa>(pass.operands[i].data + key * pass.operands[i].key_stride + lane);
      }
      store<Isa>(function(values[0], values[1], values[2]),
                 pass.out + key * strip_rows<Isa> + lane);
    }
  }
}

/// The C library's functions are exact where users count on it, as in floor(log2(8)).
template <class Isa>
void map_elements(const Pass<Real<Isa>>& pass, Real<Isa> (*function)(Real<Isa>, Real<Isa>)) {
  const auto first = pass.operands[0];
  const auto second = pass.operands[1].data != nullptr ? pass.operands[1] : first;
  for (int key = 0; key < pass.keys; ++key) {
    for (int lane = 0; lane < pass.width; ++lane) {
      pass.out[key * strip_rows<Isa> + lane] = function(
          first.data[key * first.key_stride + lane], second.data[key * second.key_stride + lane]);
    }
  }
}

template <class Isa>
struct ProgramMaths {
  using R = Real<Isa>;
  using V = Vec<Isa>;
  using Word = typename Isa::Word;

  /// From here on every Real is an integer.
  static constexpr R whole = 1 / std::numeric_limits<R>::epsilon();
  static constexpr Word sign = std::bit_cast<Word>(-R{0});

  REGARD_INLINE static V abs(V a) { return from_bits<Isa>(bits_of<Isa>(a) & ~sign); }

  REGARD_INLINE static auto is_nan(V a) { return !(a <= infinity<R>); }

  REGARD_INLINE static V floor(V a) {
    const V shifter = from_bits<Isa>((bits_of<Isa>(a) & sign) | std::bit_cast<Word>(whole));
    const V nearest = abs(a) < whole ? (a + shifter) - shifter : a;
    return nearest > a ? nearest - 1 : nearest;
  }

  REGARD_INLINE static V any_exp(V a) {
    const V small = exp<Isa>(-abs(a));
    return a > 0 ? 1 / small : small;
  }

  REGARD_INLINE static V truth(auto condition) { return condition ? Isa::broadcast(1) : V{}; }

  /// A negative index counts from the end.
  REGARD_INLINE static V offset(V before, V index, R size, Word stride) {
    const V wrapped = index < 0 ? index + size : index;
    const Bits<Isa> steps = bits_of<Isa>(wrapped + whole) - std::bit_cast<Word>(whole);
    const Bits<Isa> moved = bits_of<Isa>(before) + steps * stride;
    return from_bits<Isa>(wrapped >= 0 && wrapped < size ? moved : Bits<Isa>{} + Word{bad_offset});
  }

  static R bit_and(R a, R b) {
    if (!(std::abs(a) <= whole && std::abs(b) <= whole)) return 0;  // Only in a spare lane.
    return static_cast<R>(static_cast<int64_t>(a) & static_cast<int64_t>(b));
  }

  static R to_float32(R a, R /*b*/) { return static_cast<float>(a); }
  static R exp2(R a, R /*b*/) { return std::exp2(a); }
  static R expm1(R a, R /*b*/) { return std::expm1(a); }
  static R log(R a, R /*b*/) { return std::log(a); }
  static R log2(R a, R /*b*/) { return std::log2(a); }
  static R log10(R a, R /*b*/) { return std::log10(a); }
  static R log1p(R a, R /*b*/) { return std::log1p(a); }
  static R sin(R a, R /*b*/) { return std::sin(a); }
  static R cos(R a, R /*b*/) { return std::cos(a); }
  static R erf(R a, R /*b*/) { return std::erf(a); }
  static R power(R a, R b) { return std::pow(a, b); }
  static R fmod(R a, R b) { return std::fmod(a, b); }
};

template <class Isa>
void apply_by_element(const Pass<Real<Isa>>& pass) {
  using Maths = ProgramMaths<Isa>;
  using enum Operation;
  constexpr std::pair<Operation, Real<Isa> (*)(Real<Isa>, Real<Isa>)> functions[] = {
      {to_float32, Maths::to_float32},
      {exp2, Maths::exp2},
      {expm1, Maths::expm1},
      {log, Maths::log},
      {log2, Maths::log2},
      {log10, Maths::log10},
      {log1p, Maths::log1p},
      {sin, Maths::sin},
      {cos, Maths::cos},
      {erf, Maths::erf},
      {power, Maths::power},
      {fmod, Maths::fmod},
      {bit_and, Maths::bit_and}};
  for (const auto& [operation, function] : functions) {
    if (operation == pass.operation) map_elements<Isa>(pass, function);
  }
}

template <class Isa>
void apply_pass(const Pass<Real<Isa>>& pass) {
  using Maths = ProgramMaths<Isa>;
  using V = Vec<Isa>;
  switch (pass.operation) {
    case Operation::copy:
      return map_vectors<Isa, 1>(pass, [=](V a, V, V) { return a; });
    case Operation::abs:
      return map_vectors<Isa, 1>(pass, [=](V a, V, V) { return Maths::abs(a); });
    case Operation::floor:
      return map_vectors<Isa, 1>(pass, [=](V a, V, V) { return Maths::floor(a); });
    case Operation::exp:
      return map_vectors<Isa, 1>(pass, [=](V a, V, V) { return Maths::any_exp(a); });
    case Operation::tanh:
      return map_vectors<Isa, 1>(pass, [=](V a, V, V) { return tanh<Isa>(a); });
    case Operation::sqrt:
      return map_vectors<Isa, 1>(pass, [=](V a, V, V) { return Isa::sqrt(a); });
    case Operation::add:
      return map_vectors<Isa, 2>(pass, [=](V a, V b, V) { return a + b; });
    case Operation::subtract:
      return map_vectors<Isa, 2>(pass, [=](V a, V b, V) { return a - b; });
    case Operation::multiply:
      return map_vectors<Isa, 2>(pass, [=](V a, V b, V) { return a * b; });
    case Operation::divide:
      return map_vectors<Isa, 2>(pass, [=](V a, V b, V) { return a / b; });
    case Operation::minimum:
      return map_vectors<Isa, 2>(pass,
                                 [=](V a, V b, V) { return a < b || Maths::is_nan(a) ? a : b; });
    case Operation::maximum:
      return map_vectors<Isa, 2>(pass,
                                 [=](V a, V b, V) { return a > b || Maths::is_nan(a) ? a : b; });
    case Operation::less:
      return map_vectors<Isa, 2>(pass, [=](V a, V b, V) { return Maths::truth(a < b); });
    case Operation::less_equal:
      return map_vectors<Isa, 2>(pass, [=](V a, V b, V) { return Maths::truth(a <= b); });
    case Operation::equal:
      return map_vectors<Isa, 2>(pass, [=](V a, V b, V) { return Maths::truth(a == b); });
    case Operation::chain:
      return map_vectors<Isa, 2>(pass, [=](V a, V b, V) { return a == 0 ? a : a * b; });
    case Operation::offset:
      return map_vectors<Isa, 2>(
          pass, [size = static_cast<Real<Isa>>(pass.size),
                 stride = static_cast<typename Isa::Word>(pass.stride)](V a, V b, V) {
            return Maths::offset(a, b, size, stride);
          });
    case Operation::select:
      return map_vectors<Isa, 3>(pass, [=](V a, V b, V c) { return a != 0 ? b : c; });
    default:
      return apply_by_element<Isa>(pass);
  }
}

template <class Isa>
void collect_bits(const ScoreTile<Real<Isa>>& tile, std::uint64_t* words) {
  constexpr int word_keys = 8 * sizeof(typename Isa::Word);
  for (int lane = 0; lane < tile.vectors * Isa::lanes; lane += Isa::lanes) {
    std::fill_n(words + lane, Isa::lanes, 0);
    for (int first = tile.keys.begin; first < tile.keys.end; first += word_keys) {
      Bits<Isa> bits{};
      for (int key = std::min(first + word_keys, tile.keys.end) - 1; key >= first; --key) {
        const auto set = load<Isa>(tile.data + key * strip_rows<Isa> + lane) != 0;
        bits = bits + bits - reinterpret_cast<Bits<Isa>>(set);
      }
      for (int i = 0; i < Isa::lanes; ++i) words[lane + i] |= std::uint64_t{bits[i]} << first;
    }
  }
}

template <class Isa>
constexpr ProgramKernels<Real<Isa>> program_kernels{.apply = apply_pass<Isa>,
                                                    .collect_bits = collect_bits<Isa>};

}  // namespace regard::cpu
