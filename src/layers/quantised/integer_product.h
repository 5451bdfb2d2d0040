// Products with quantised weights. Each token's activations are quantised from its own values, so
// here too an element's bits depend only on its own row and column.
#pragma once

#include "layers/product.h"

namespace regard::layers {

/// As `multiply`, for products of activations and the transpose of quantised weights.
void multiply_quantised(Pass& pass, std::span<const Product> products);

/// Runs `last` on function(products[0]), times products[1] if there is one. Those hidden rows are
/// only ever stored quantised, and the bits are those of the separate steps. `last.a` gives only
/// its shape.
void feed_forward_quantised(Pass& pass, std::span<const Product> products, Activation function,
                            const Product& last);

/// Whether that is faster than the separate steps, which share a few rows out better.
bool fuses_feed_forward(const Pass& pass, std::span<const Product> products, const Product& last);

}  // namespace regard::layers
