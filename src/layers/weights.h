// Learned numbers, stored as the product reads them, so that neither inference nor training ever
// packs a second copy.
#pragma once

#include <deque>
#include <functional>
#include <random>
#include <string>

#include "base/elements.h"
#include "base/errors.h"
#include "base/format.h"
#include "base/memory.h"
#include "cpu/layer_kernels.h"

namespace regard::layers {

/// A matrix (outputs, inputs) in panels of 16 outputs, or a vector, which is always float32.
/// Its padding is 0. Gradients and an optimiser's moments have the same layout.
class Weights {
 public:
  Weights(std::string name, const Dims& shape, const Format& format, float start);

  const std::string& name() const { return name_; }
  const Dims& shape() const { return shape_; }
  const Format& format() const { return format_; }
  /// Of weights that are not quantised, as are `layout`, `address` and the arrays.
  DType dtype() const { return dtype_of(format_); }
  bool is_matrix() const { return shape_.size() == 2; }
  int64_t outputs() const { return shape_[0]; }
  int64_t inputs() const { return is_matrix() ? shape_[1] : 1; }

  /// Of the transpose: (input, output).
  cpu::PanelLayout layout() const { return {cpu::panel_columns, panel_stride_}; }
  /// In elements, with the padding.
  int64_t size() const;
  int64_t panel_bytes() const { return panel_bytes_; }
  int64_t bytes() const { return size() / panel_stride_ * panel_bytes_; }
  /// The segment of a panel that begins with this input.
  std::byte* segment(int64_t input, int64_t output) const {
    return data_ + output / cpu::panel_columns * panel_bytes_ +
           format_.bytes(input) * cpu::panel_columns;
  }
  /// Of a weight that begins one of the format's units.
  const std::byte* address(int64_t input, int64_t output) const {
    return data_ + format().bytes(layout().at(input, output));
  }

  std::byte* data() const { return data_; }
  float* floats() const { return reinterpret_cast<float*>(data_); }
  /// It is made, as zeros, when first asked for.
  float* gradient();
  bool has_gradient() const { return gradient_ != nullptr; }

  /// The numbers of these weights' shape and layout that lie at one address.
  struct Array {
    std::byte* data;
    DType dtype;
  };
  Array values() const { return {data_, dtype()}; }
  static Array array(float* data) { return {reinterpret_cast<std::byte*>(data), DType::float32}; }

  /// Both copy a block of any floating type and strides, whose corner is (output, input).
  void pack(const ConstView& block, const Array& to, int64_t output = 0, int64_t input = 0) const;
  void unpack(const Array& from, const View& block, int64_t output = 0) const;

  void clear_padding() const;
  /// A vector is filled with its starting value, and a matrix uniformly within ±1/√inputs.
  void initialise(std::mt19937_64& random) const;

 private:
  friend class WeightSet;

  std::string name_;
  Dims shape_;
  const Format& format_;
  float start_;
  int64_t panel_stride_;
  int64_t panel_bytes_;
  std::byte* data_ = nullptr;
  Memory gradient_;
};

void check_weight_type(const Checker& check, DType dtype);

/// Zeros, as many as `weights` has elements.
Memory zeros_like(const Weights& weights);

/// All the weights of a layer or a model. They share one block, so that small ones lie on huge
/// pages too.
class WeightSet {
 public:
  /// Gives a matrix's format. It is asked about vectors too, and may refuse either.
  using ChooseFormat = std::function<const Format&(const std::string& name, const Dims& shape)>;

  explicit WeightSet(ChooseFormat choose) : choose_(std::move(choose)) {}

  /// The result keeps its address, and has no memory before `allocate`.
  Weights* add(std::string name, const Dims& shape, float start = 0);
  void allocate();

  std::deque<Weights>& all() { return all_; }
  const std::deque<Weights>& all() const { return all_; }

 private:
  ChooseFormat choose_;
  std::deque<Weights> all_;
  Memory memory_;
};

inline WeightSet::ChooseFormat all_of(const Format& format) {
  return [&format](const std::string& /*name*/, const Dims& /*shape*/) -> const Format& {
    return format;
  };
}

}  // namespace regard::layers
