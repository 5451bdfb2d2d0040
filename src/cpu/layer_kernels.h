// The kernels of the layers around attention, and the data that they take.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/shapes.h"
#include "regard/activation.h"
#include "regard/view.h"

namespace regard::cpu {

/// A product's right side lies in panels of [step][panel_columns]: a cache line of float32 for each
/// step. The layout is the same for every instruction set.
constexpr int panel_columns = 16;
/// The widest register block. Panels and biases are padded to a multiple of this.
constexpr int widest_columns = 64;

/// Element (row, column) lies at row · pitch + column / 16 · panel_stride + column % 16. That
/// describes both ordinary rows and panels.
struct PanelLayout {
  int64_t pitch;
  int64_t panel_stride = panel_columns;

  constexpr int64_t at(int64_t row, int64_t column) const {
    return row * pitch + column / panel_columns * panel_stride + column % panel_columns;
  }
};

/// C = A·B + bias + addend, of which the last two may be null. There is at least one step.
struct PanelProduct {
  const float* a;  // [row][step]
  int64_t a_pitch;
  const std::byte* b;  // In the format of the product's row in the table.
  int64_t b_panel_stride;
  float* c;
  PanelLayout c_layout;
  const float* bias;
  const float* addend;  // It may be C.
  PanelLayout addend_layout;
  int rows;
  int columns;
  int steps;
};

/// The linear layers' product, for one format of weights.
struct PanelProducts {
  /// The rows of a register block.
  int register_rows;
  void (*multiply)(const PanelProduct& product);
  /// Copies `count` weights, whole vectors, as float32. With more rows than a register block has,
  /// multiplying those is faster. It is null if the weights are best read as they lie.
  void (*widen)(const std::byte* from, int64_t count, float* to);
};

/// One row of a LayerNorm or an RMSNorm.
struct NormRow {
  const float* x;
  const float* weight;
  int width;
  float epsilon;
  bool centres;
};

struct NormGradients {
  float* x;
  const float* addend;  // Joins the gradient of x, unless it is null.
  float* weight;        // Added to.
  float* bias;          // Added to.
};

/// A run of parameters, with what AdamW keeps for each.
struct AdamRun {
  float* values;
  float* gradients;
  float* means;
  float* squares;
  int64_t count;  // Whole vectors.
};

struct AdamFactors {
  float gradient;  // For clipping.
  float beta1;
  float beta2;
  float one_minus_beta1;
  float one_minus_beta2;
  float decay;   // Multiplies the values.
  float step;    // The learning rate, over the mean's correction.
  float square;  // One over the square's correction.
  float epsilon;
};

struct SoftmaxSum {
  float max;
  double sum;  // Of exp((x - max) · scale).
};

struct LayerKernels {
  /// to[column][row] = from[row][column], for 16 rows and 16 columns.
  void (*transpose)(const float* from, int64_t from_pitch, float* to, int64_t to_pitch);

  /// `bias` may be null.
  void (*normalise)(const NormRow& row, const float* bias, float* y);
  void (*normalise_backward)(const NormRow& row, const float* d_y, const NormGradients& gradients);

  /// y = f(x), or f(x) · up unless that is null. `y` may be `x`.
  void (*activate)(Activation function, const float* x, const float* up, int width, float* y);
  /// `d` comes as the gradient of y, and leaves as that of x.
  void (*activate_backward)(Activation function, const float* x, const float* up, int width,
                            float* d, float* d_up);

  /// weights = exp((x - max) · scale), unless that is null. It may be `x`.
  SoftmaxSum (*exponentiate)(const float* x, int width, float scale, float* weights);
  /// Of whole vectors.
  double (*sum_squares)(const float* values, int64_t count);
  /// Also clears the gradients.
  void (*adam)(const AdamRun& run, const AdamFactors& factors);
};

}  // namespace regard::cpu
