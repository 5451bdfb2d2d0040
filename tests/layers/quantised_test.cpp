#include <cmath>

#include "layers/modules/feed_forward.h"
#include "layers/quantised/integer_product.h"
#include "layers/quantised/quantised_weights.h"
#include "support/case.h"
#include "support/targets.h"
#include "support/tensor.h"

namespace regard::test {
namespace {

using layers::Weights;

constexpr const Format* quantised_formats[] = {
    &formats::rotated_int8, &formats::output_int8, &formats::rotated_int4, &formats::q8_0,
    &formats::q4_0,         &formats::q4_1,        &formats::q5_0,         &formats::q5_1,
    &formats::iq4_nl,       &formats::q4_k,        &formats::q5_k,         &formats::q6_k};

bool is_rotated(const Format& format) {
  return format.segment_bytes > 0;
}

bool is_bounded(const Format& format) {
  const std::string_view path = cpu::active_path().name();
  return path.starts_with("avx") && !path.ends_with("vnni") &&
         (format == formats::rotated_int8 || format == formats::q8_0 || format == formats::iq4_nl);
}

/// The values whose rotation is 64 times `rotated`, by the transform's definition.
void unrotate(std::span<float> rotated) {
  for (std::size_t first = 0; first < rotated.size(); first += 64) {
    float plain[64] = {};
    for (unsigned i = 0; i < 64; ++i) {
      for (unsigned j = 0; j < 64; ++j) {
        const int flips = std::popcount(i & j) + std::popcount(i & i >> 3);
        plain[i] += flips % 2 == 0 ? rotated[first + j] : -rotated[first + j];
      }
    }
    std::ranges::copy(plain, &rotated[first]);
  }
}

struct Rows {
  std::vector<float> values;
  int64_t columns;

  Rows(int64_t rows, int64_t width) : values(rows * width), columns(width) {}
  Rows(int64_t rows, int64_t width, Random& random) : Rows(rows, width) {
    for (float& value : values) value = static_cast<float>(random.normal());
  }
  int64_t rows() const { return std::ssize(values) / columns; }
  layers::Matrix matrix() { return {values.data(), rows(), columns, columns}; }
  Values row(int64_t index) const {
    return {values.begin() + index * columns, values.begin() + (index + 1) * columns};
  }
};

/// Each row has one magnitude and a pattern of signs, so that the sums are as large as they can be.
Rows extreme_rows(const Format& format, int64_t rows, int64_t inputs) {
  constexpr float patterns[][4] = {{1, 1, 1, 1}, {-1, -1, -1, -1}, {1, -1, 1, -1}, {0, 0, 0, 0}};
  Rows x(rows, inputs);
  for (int64_t at = 0; at < rows * inputs; ++at) {
    const int64_t kind = at / inputs % 4;
    x.values[at] = kind == 3 ? static_cast<float>(at % 16 < 2) : patterns[kind][at % 4];
  }
  if (is_rotated(format)) unrotate(x.values);
  return x;
}

/// The activations that the kernel's codes stand for.
Rows as_quantised(const Format& format, const Rows& x) {
  Rows kept(x.rows(), x.columns);
  for (int64_t row = 0; row < x.rows(); ++row) {
    for (int64_t input = 0; input < x.columns; input += segment_elements) {
      const auto width = static_cast<int>(std::min<int64_t>(x.columns - input, segment_elements));
      cpu::QuantisedSegment segment{};
      layers::integer_products(format).few.quantise(&x.values[row * x.columns + input], width,
                                                    segment);
      const bool bounded = is_bounded(format);
      float values[segment_elements];
      for (int i = 0; i < segment_elements; ++i) {
        const auto factor = static_cast<float>(
            bounded ? segment.terms[i / 16 * 2 + 1] >> (i / 2 % 2 * 16) & 0xffff : 1);
        values[i] = static_cast<float>(segment.codes[i]) * factor *
                    (is_rotated(format) ? segment.scales[0] / 64 : segment.scales[i / 32]);
      }
      if (is_rotated(format)) unrotate(values);
      std::copy_n(values, width, &kept.values[row * x.columns + input]);
    }
  }
  return kept;
}

/// Any bytes are a file's unit, if its 16-bit fields are finite. With `extreme`, an output's codes
/// are all alike.
void fill_as_file(const Weights& weights, Random& random, bool extreme) {
  const Format& format = weights.format();
  std::vector<std::byte> row(format.bytes(weights.inputs()));
  for (int64_t output = 0; output < weights.outputs(); ++output) {
    constexpr int ends[] = {0x00, 0xff, 0x80, 0x7f};
    for (std::byte& byte : row) {
      byte = static_cast<std::byte>(extreme ? ends[output % 4] : random.between(0, 255));
    }
    for (std::size_t unit = 0; unit < row.size(); unit += format.unit_bytes) {
      std::byte* field = &row[unit + (format == formats::q6_k ? 208 : 0)];
      write(field, round_to_float16(static_cast<float>(random.normal())));
      if (format.unit_bytes % 4 == 0)
        write(field + 2, round_to_float16(static_cast<float>(random.normal())));
    }
    layers::interleave(row.data(), weights, output);
  }
}

void fill(const Weights& weights, Random& random, bool extreme = false) {
  weights.clear_padding();
  if (!weights.is_matrix()) {
    std::generate_n(weights.floats(), weights.outputs(), [&] { return random.normal(); });
  } else if (is_rotated(weights.format())) {
    Rows given = extreme ? extreme_rows(weights.format(), weights.outputs(), weights.inputs())
                         : Rows(weights.outputs(), weights.inputs(), random);
    layers::quantise({given.values.data(), weights.shape()}, weights, 0, 0);
  } else {
    fill_as_file(weights, random, extreme);
  }
}

Values weights_of(const Weights& weights, int64_t output) {
  std::vector<float> row(weights.inputs());
  layers::add_quantised_row(weights, output, 1, row.data());
  return {row.begin(), row.end()};
}

struct QuantisedLinear {
  layers::WeightSet set;
  layers::Linear linear;

  QuantisedLinear(const Format& format, int64_t inputs, int64_t outputs, Random& random,
                  bool extreme = false)
      : set(layers::all_of(format)), linear(set, "", {inputs, outputs}) {
    set.allocate();
    for (const Weights& each : set.all()) fill(each, random, extreme);
  }

  const Weights& weights() const { return set.all()[0]; }
  Rows operator()(const layers::ConstMatrix& x, Executor* executor = nullptr) const {
    Rows y(x.rows, linear.outputs());
    layers::Pass pass(executor);
    linear.forward(pass, x, y.matrix());
    return y;
  }

  /// Only float32's roundings may part it from the product of its operands as they are read back.
  void expect_exact(Rows given) const {
    const Rows y = (*this)(given.matrix());
    const Rows x = as_quantised(weights().format(), given);
    for (int64_t output = 0; output < y.columns; ++output) {
      const Values own = weights_of(weights(), output);
      for (int64_t row = 0; row < y.rows(); ++row) {
        double sum = set.all()[1].floats()[output];
        double squares = 0;
        double weight_squares = 0;
        for (int64_t i = 0; i < x.columns; ++i) {
          const double value = x.values[row * x.columns + i];
          sum += value * own[i];
          squares += value * value;
          weight_squares += own[i] * own[i];
        }
        ASSERT_NEAR(y.values[row * y.columns + output], sum,
                    1e-6 * (1 + std::sqrt(squares * weight_squares)))
            << weights().format().name << ", row " << row << ", output " << output;
      }
    }
  }
};

/// A whole segment, and a part of one if the format has such.
int64_t awkward_inputs(const Format& format) {
  return format.unit_elements == 256 ? 512 : 256 + format.unit_elements;
}

ON_EVERY_INTEGER_TARGET(IntegerProduct);

TEST_P(IntegerProduct, IsTheProductOfItsCodes) {
  Random random(1);
  for (const Format* format : quantised_formats) {
    const int64_t inputs = awkward_inputs(*format);
    const QuantisedLinear layer(*format, inputs, light() ? 19 : 131, random);
    for (const int64_t rows : {3, 9}) {
      layer.expect_exact(Rows(rows, inputs, random));
    }
  }
}

TEST_P(IntegerProduct, QuantisedActivationsAreNearTheGivenOnes) {
  Random random(8);
  for (const Format* format : quantised_formats) {
    const Rows given(4, awkward_inputs(*format), random);
    const Rows x = as_quantised(*format, given);
    double errors = 0;
    for (std::size_t i = 0; i < x.values.size(); ++i) {
      errors += std::pow(x.values[i] - given.values[i], 2);
    }
    EXPECT_LT(std::sqrt(errors / static_cast<double>(x.values.size())), 0.009) << format->name;
  }
}

TEST_P(IntegerProduct, NoSumSaturatesOrOverflows) {
  Random random(2);
  for (const Format* format : quantised_formats) {
    const int64_t inputs = light() ? 256 : 4096;
    const QuantisedLinear layer(*format, inputs, 4, random, true);
    for (const int64_t rows : {4, 8}) {
      layer.expect_exact(extreme_rows(*format, rows, inputs));
    }
  }
}

TEST_P(IntegerProduct, ARowHasTheSameBitsInAnyBatchAndOnAnyThreads) {
  Random random(3);
  for (const Format* format : quantised_formats) {
    const QuantisedLinear layer(*format, awkward_inputs(*format), light() ? 5 : 200, random);
    Rows x(light() ? 7 : 301, layer.linear.inputs(), random);
    const Rows all = layer(x.matrix(), &serial_executor());
    Threads threads(3);
    for (const int64_t count : {int64_t{1}, int64_t{4}, x.rows() - 2}) {
      const Rows some = layer(x.matrix().part(1, count), &threads);
      for (int64_t row = 0; row < count; ++row) {
        ASSERT_TRUE(identical(some.row(row), all.row(row + 1))) << format->name << ", " << count;
      }
    }
  }
}

TEST_P(IntegerProduct, WhatIsNotFiniteReachesItsOwnRowAlone) {
  Random random(4);
  for (const Format* format : {&formats::rotated_int8, &formats::rotated_int4, &formats::q4_0,
                               &formats::q4_k, &formats::q6_k}) {
    const QuantisedLinear layer(*format, 256, 3, random);
    Rows x(6, 256, random);
    const Rows clean = layer(x.matrix());
    x.matrix().row(1)[77] = NAN;
    x.matrix().row(2)[255] = -INFINITY;
    std::fill_n(x.matrix().row(3), 256, 0.0F);
    const Rows y = layer(x.matrix());
    for (const int64_t row : {0, 4, 5}) EXPECT_TRUE(identical(y.row(row), clean.row(row)));
    for (int64_t output = 0; output < 3; ++output) {
      EXPECT_TRUE(std::isnan(y.row(1)[output])) << format->name;
      EXPECT_FALSE(std::isfinite(y.row(2)[output])) << format->name;
      EXPECT_EQ(y.row(3)[output], layer.set.all()[1].floats()[output]) << format->name;
    }
  }
}

TEST_P(IntegerProduct, QuantisedWeightsAreNearTheGivenOnesAndAlikeOnEveryTarget) {
  Random random(5);
  for (const auto& [format, bound] :
       {std::pair(&formats::rotated_int8, 0.009), std::pair(&formats::rotated_int4, 0.085)}) {
    Rows given(18, 300, random);
    for (int64_t output = 0; output < given.rows(); ++output) given.matrix().row(output)[7] = 9;
    layers::WeightSet set(layers::all_of(*format));
    const Weights* own = set.add("own", {18, 300});
    const Weights* portable = set.add("portable", {18, 300});
    set.allocate();
    for (const Weights& each : set.all()) std::fill_n(each.data(), each.bytes(), std::byte{});
    layers::quantise({given.values.data(), own->shape()}, *own, 0, 0);
    double errors = 0;
    double squares = 0;
    for (int64_t output = 0; output < given.rows(); ++output) {
      const Values read = weights_of(*own, output);
      const Values exact = given.row(output);
      for (std::size_t i = 0; i < read.size(); ++i) {
        errors += std::pow(read[i] - exact[i], 2);
        squares += std::pow(exact[i], 2);
      }
    }
    EXPECT_LT(std::sqrt(errors / squares), bound);

    const cpu::Path* tested = &cpu::active_path();
    const cpu::Path scalar({&cpu::scalar_target});
    cpu::use_path(&scalar);
    layers::quantise({given.values.data(), own->shape()}, *portable, 0, 0);
    cpu::use_path(tested);
    EXPECT_EQ(std::memcmp(own->data(), portable->data(), own->bytes()), 0);
  }
}

TEST_P(IntegerProduct, AFilesWeightsAreReadAsThePortablePathReadsThem) {
  Random random(6);
  const cpu::Path* tested = &cpu::active_path();
  const cpu::Path scalar({&cpu::scalar_target});
  for (const Format* format : std::span(quantised_formats).subspan(3)) {
    const QuantisedLinear layer(*format, 256, 16, random);
    cpu::use_path(&scalar);
    const Values expected = weights_of(layer.weights(), 13);
    cpu::use_path(tested);
    EXPECT_TRUE(identical(weights_of(layer.weights(), 13), expected)) << format->name;
  }
}

TEST_P(IntegerProduct, AFusedFeedForwardHasTheBitsOfItsSteps) {
  Random random(7);
  for (const bool gated : {false, true}) {
    const QuantisedLinear gate(formats::rotated_int4, 40, 300, random);
    const QuantisedLinear up(formats::rotated_int8, 40, 300, random);
    const QuantisedLinear down(formats::rotated_int8, 300, 40, random);
    Rows x(light() ? 5 : 290, 40, random);
    Rows hidden = gate(x.matrix());
    Rows factor = up(x.matrix());
    layers::Pass pass(nullptr);
    layers::activate(pass, Activation::silu, hidden.matrix(),
                     gated ? factor.matrix() : layers::Matrix{}, hidden.matrix());

    Rows fused(x.rows(), 40);
    const layers::Product first[] = {gate.linear.product(x.matrix(), {}),
                                     up.linear.product(x.matrix(), {})};
    layers::feed_forward_quantised(pass, std::span(first, gated ? 2 : 1), Activation::silu,
                                   down.linear.product({nullptr, x.rows(), 300}, fused.matrix()));
    EXPECT_EQ(fused.values, down(hidden.matrix()).values);
  }
}

}  // namespace
}  // namespace regard::test
