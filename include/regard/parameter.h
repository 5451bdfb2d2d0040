// A layer's learned numbers.
#pragma once

#include <memory>
#include <string>

#include "regard/export.h"
#include "regard/view.h"

namespace regard {

namespace layers {
class Weights;
struct Access;
}  // namespace layers

/// A matrix (outputs, inputs) or a vector. It lies in the kernels' own layout, so you reach it by
/// copying, from or to any floating type. A copy of a Parameter stands for the same numbers.
class REGARD_API Parameter {
 public:
  /// Within its layer, such as "query.weight".
  const std::string& name() const;
  const Dims& shape() const;

  void assign(const ConstView& values) const;
  void read(const View& values) const;
  /// The sum over the backward calls since an optimiser's last step.
  void read_gradient(const View& gradient) const;

 private:
  friend struct layers::Access;
  REGARD_PRIVATE explicit Parameter(std::shared_ptr<layers::Weights> weights);

  std::shared_ptr<layers::Weights> weights_;
};

}  // namespace regard
