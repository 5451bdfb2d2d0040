#include "regard/parameter.h"

#include "attention/backward/broadcast_sum.h"
#include "layers/core.h"
#include "layers/view_rows.h"

namespace regard {

Parameter::Parameter(std::shared_ptr<layers::Weights> weights) : weights_(std::move(weights)) {}

const std::string& Parameter::name() const {
  return weights_->name();
}

const Dims& Parameter::shape() const {
  return weights_->shape();
}

void Parameter::assign(const ConstView& values) const {
  const Checker check("Parameter.assign");
  check.input(name(), values, values.dtype(), shape());
  check.floating(name(), values);
  weights_->pack(values, weights_->values());
}

void Parameter::read(const View& values) const {
  layers::check_result(Checker("Parameter.read"), name(), values, shape());
  weights_->unpack(weights_->values(), values);
}

void Parameter::read_gradient(const View& gradient) const {
  layers::check_result(Checker("Parameter.read_gradient"), name(), gradient, shape());
  if (!weights_->has_gradient()) return clear(gradient, serial_executor());
  weights_->unpack(layers::Weights::array(weights_->gradient()), gradient);
}

void layers::check_trainable(const Checker& check, std::span<const Parameter> parameters) {
  for (const Parameter& parameter : parameters) {
    if (const DType dtype = Access::unwrap(parameter)->dtype(); dtype != DType::float32) {
      check.refuse(parameter.name(), " is stored as ", dtype, ", expected float32 for training");
    }
  }
}

}  // namespace regard
