// From the states of each text's tokens to one row.
#pragma once

#include "layers/batch.h"

namespace regard::model {

enum class PoolingMode : std::uint8_t { first, max, mean, mean_by_root, weighted_mean, last };

/// A temporary with a row for each text, which has the modes' results side by side. The first
/// `skipped` tokens of a text do not count, and each has more.
layers::Matrix pool(layers::Pass& pass, const layers::ConstMatrix& states, layers::Integers offsets,
                    std::span<const PoolingMode> modes, int64_t skipped = 0);

/// Gives each row a length of 1, in place.
layers::Matrix normalise_rows(layers::Pass& pass, const layers::Matrix& rows);

}  // namespace regard::model
