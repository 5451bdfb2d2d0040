#pragma once

#include "layers/batch.h"

namespace regard::layers {

/// The mean cross-entropy over the rows whose target is not negative. `d_logits` may be left out,
/// or be `logits`.
double cross_entropy(Pass& pass, const ConstMatrix& logits, Integers targets,
                     const Matrix& d_logits);

}  // namespace regard::layers
