#include "layers/weights.h"

#include <cmath>
#include <new>
#include <utility>

namespace regard::layers {
namespace {

/// Calls `copy(offset in the panels, offset in the block)` for each element of `block`, in the
/// order of the panels.
template <class Copy>
void each_element(const cpu::PanelLayout& layout, const ConstView& block, int64_t output,
                  int64_t input, const Copy& copy) {
  const bool matrix = block.rank() == 2;
  const int64_t inputs = matrix ? block.shape()[1] : 1;
  const int64_t row_stride = block.strides()[0];
  const int64_t column_stride = matrix ? block.strides()[1] : 0;
  for (int64_t row = 0, count = 0; row < block.shape()[0]; row += count) {
    count =
        std::min(block.shape()[0] - row, cpu::panel_columns - (output + row) % cpu::panel_columns);
    int64_t packed = layout.at(input, output + row);
    for (int64_t column = 0; column < inputs; ++column, packed += cpu::panel_columns) {
      const int64_t given = row * row_stride + column * column_stride;
      for (int64_t i = 0; i < count; ++i) copy(packed + i, given + i * row_stride);
    }
  }
}

/// Calls `function(copy)`, where `copy(to, from)` converts one element, given their offsets.
template <class Function>
void with_copy(std::byte* to, DType to_type, const std::byte* from, DType from_type,
               const Function& function) {
  if (to_type == from_type) {
    return with_floating_type(to_type, [&]<class T>(T) {
      function([=](int64_t target, int64_t source) {
        write(to + target * int64_t{sizeof(T)}, read<T>(from + source * int64_t{sizeof(T)}));
      });
    });
  }
  function([=](int64_t target, int64_t source) {
    write_real(to + target * size_of(to_type), to_type,
               read_real<float>(from + source * size_of(from_type), from_type));
  });
}

}  // namespace

Weights::Weights(std::string name, const Dims& shape, const Format& format, float start)
    : name_(std::move(name)),
      shape_(shape),
      format_(is_matrix() ? format : formats::float32),
      start_(start),
      // The backward pass transposes squares, so inputs are padded too.
      panel_stride_((is_matrix() ? round_up(inputs(), cpu::panel_columns) : 1) *
                    cpu::panel_columns),
      panel_bytes_(format_.bytes(panel_stride_ / cpu::panel_columns) * cpu::panel_columns) {}

int64_t Weights::size() const {
  return round_up(outputs(), cpu::widest_columns) / cpu::panel_columns * panel_stride_;
}

float* Weights::gradient() {
  if (!gradient_) gradient_ = zeros_like(*this);
  return reinterpret_cast<float*>(gradient_.get());
}

void Weights::pack(const ConstView& block, const Array& to, int64_t output, int64_t input) const {
  with_copy(to.data, to.dtype, static_cast<const std::byte*>(block.data()), block.dtype(),
            [&](const auto copy) { each_element(layout(), block, output, input, copy); });
}

void Weights::unpack(const Array& from, const View& block, int64_t output) const {
  with_copy(static_cast<std::byte*>(block.data()), block.dtype(), from.data, from.dtype,
            [&](const auto copy) {
              each_element(layout(), block, output, 0,
                           [=](int64_t packed, int64_t given) { copy(given, packed); });
            });
}

void Weights::clear_padding() const {
  const bool whole_panels = inputs() * cpu::panel_columns == panel_stride_;
  std::fill(segment(0, whole_panels ? outputs() : 0), data_ + bytes(), std::byte{});
}

void Weights::initialise(std::mt19937_64& random) const {
  clear_padding();
  const float bound = 1 / std::sqrt(static_cast<float>(inputs()));
  for (int64_t output = 0; output < outputs(); ++output) {
    for (int64_t input = 0; input < inputs(); ++input) {
      // The standard's distributions differ between libraries.
      const float value =
          is_matrix() ? (static_cast<float>(random() >> 40) * 0x1p-23F - 1) * bound : start_;
      write_real(data_ + format().bytes(layout().at(input, output)), dtype(), value);
    }
  }
}

void check_weight_type(const Checker& check, DType dtype) {
  if (!is_floating(dtype) || dtype == DType::float64) {
    check.refuse("dtype is ", dtype, ", expected float32, bfloat16 or float16");
  }
}

Memory zeros_like(const Weights& weights) {
  const int64_t bytes = weights.size() * int64_t{sizeof(float)};
  Memory memory = allocate(bytes);
  std::fill_n(memory.get(), bytes, std::byte{});
  return memory;
}

Weights* WeightSet::add(std::string name, const Dims& shape, float start) {
  const Format& format = choose_(name, shape);
  return &all_.emplace_back(std::move(name), shape, format, start);
}

void WeightSet::allocate() {
  choose_ = nullptr;  // It may refer to a loader that will soon be gone.
  int64_t bytes = 0;
  for (const Weights& weights : all_) {
    if (__builtin_add_overflow(bytes, weights.bytes(), &bytes)) throw std::bad_alloc();
  }
  memory_ = regard::allocate(bytes);
  std::byte* next = memory_.get();
  for (Weights& weights : all_) weights.data_ = std::exchange(next, next + weights.bytes());
}

}  // namespace regard::layers
