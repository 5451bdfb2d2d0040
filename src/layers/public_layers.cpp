// The public layers' constructors. Each puts a layer into the form of a Core.
#include "layers/core.h"
#include "layers/modules/embedding.h"
#include "layers/modules/residual_block.h"

namespace regard::layers {
namespace {

/// For layers that work out `d_x` on their way, wanted or not.
Matrix wanted(Pass& pass, const Matrix& d_x, const ConstMatrix& like) {
  return d_x.given() ? d_x : pass.temporary(like.rows, like.columns);
}

Backward run(const Embedding& layer, Pass& pass, Given& given, const Matrix& y) {
  const Integers ids = given.ids;
  const Integers positions = given.batch.positions;
  layer.check_ids(given.check, ids);
  layer.check_positions(given.check, positions);
  layer.forward(pass, ids, positions, y);
  return [=, &layer](Pass& back, const ConstMatrix& d_y, const Matrix&, const Matrix&) {
    layer.backward(back, ids, positions, d_y);
  };
}

Backward run(const Linear& layer, Pass& pass, Given& given, const Matrix& y) {
  layer.forward(pass, given.x, y);
  return
      [x = given.x, &layer](Pass& back, const ConstMatrix& d_y, const Matrix& d_x, const Matrix&) {
        layer.backward(back, transpose(back, x), d_y, d_x);
      };
}

Backward run(const Norm& layer, Pass& pass, Given& given, const Matrix& y) {
  layer.forward(pass, given.x, y);
  return
      [x = given.x, &layer](Pass& back, const ConstMatrix& d_y, const Matrix& d_x, const Matrix&) {
        layer.backward(back, x, d_y, wanted(back, d_x, x));
      };
}

Backward run(const FeedForward& layer, Pass& pass, Given& given, const Matrix& y) {
  const FeedForward::Saved saved = layer.forward(pass, given.x, y);
  return [=, &layer](Pass& back, const ConstMatrix& d_y, const Matrix& d_x, const Matrix&) {
    layer.backward(back, saved, d_y, d_x);
  };
}

void prepare(const MultiHeadAttention& layer, Pass& pass, Given& given) {
  layer.check_source(given.check, given.source.given());
  if (const KVCache* cache = given.batch.continued.cache) layer.check_cache(given.check, *cache);
  layer.prepare(pass, given.batch);
}

Backward run(const MultiHeadAttention& layer, Pass& pass, Given& given, const Matrix& y) {
  prepare(layer, pass, given);
  const bool cross = given.source.given();
  const MultiHeadAttention::Saved saved = layer.forward(
      pass,
      {given.x, cross ? given.source : given.x, given.batch, given.source_offsets, given.layer}, y);
  return
      [=, &layer](Pass& back, const ConstMatrix& d_y, const Matrix& d_x, const Matrix& d_source) {
        layer.backward(back, saved, d_y, d_x, cross ? d_source : d_x);
      };
}

Backward run(const ResidualBlock& layer, Pass& pass, Given& given, const Matrix& y) {
  prepare(layer.attention(), pass, given);
  const ResidualBlock::Saved saved =
      layer.forward(pass, given.batch, given.layer, given.x, y, {given.batch.offsets});
  return [=, &layer](Pass& back, const ConstMatrix& d_y, const Matrix& d_x, const Matrix&) {
    layer.backward(back, saved, d_y, wanted(back, d_x, d_y));
  };
}

template <class Inner>
std::shared_ptr<const Core> with_layer(Core core, Inner layer) {
  core.forward = [layer = std::move(layer)](Pass& pass, Given& given, const Matrix& y) {
    return run(layer, pass, given, y);
  };
  return std::make_shared<const Core>(std::move(core));
}

/// `core` has its name and sizes.
template <class Inner, class Options>
std::shared_ptr<const Core> make_core(Core core, const Options& options, std::mt19937_64& random,
                                      DType dtype) {
  const Checker check(core.name);
  check_options(check, options);
  check_weight_type(check, dtype);
  const auto set = std::make_shared<WeightSet>(all_of(format_of(dtype)));
  Inner layer(*set, "", options);
  set->allocate();
  for (Weights& weights : set->all()) {
    weights.initialise(random);
    core.parameters.push_back(Access::wrap({set, &weights}));
  }
  return with_layer(std::move(core), std::move(layer));
}

std::shared_ptr<const Core> make_norm(const NormOptions& options) {
  static std::mt19937_64 unused;  // NOLINT(bugprone-random-generator-seed): vectors draw nothing.
  return make_core<Norm>({"Norm", options.width, options.width}, options, unused, DType::float32);
}

std::shared_ptr<const Core> make_tied(const Parameter& weight) {
  Weights& matrix = *Access::unwrap(weight);
  if (!matrix.is_matrix()) {
    Checker("Linear").refuse("weight has shape ", matrix.shape(), ", expected (outputs, inputs)");
  }
  return with_layer({.name = "Linear",
                     .inputs = matrix.inputs(),
                     .outputs = matrix.outputs(),
                     .parameters = {weight}},
                    Linear(&matrix, nullptr));
}

}  // namespace
}  // namespace regard::layers

namespace regard {

using layers::make_core;

Embedding::Embedding(const EmbeddingOptions& options, std::mt19937_64& random, DType dtype)
    : Layer(make_core<layers::Embedding>({"Embedding", 0, options.width}, options, random, dtype)) {
}

Linear::Linear(const LinearOptions& options, std::mt19937_64& random, DType dtype)
    : Layer(make_core<layers::Linear>({"Linear", options.inputs, options.outputs}, options, random,
                                      dtype)) {}

Linear::Linear(const Parameter& weight) : Layer(layers::make_tied(weight)) {}

Norm::Norm(const NormOptions& options) : Layer(layers::make_norm(options)) {}

FeedForward::FeedForward(const FeedForwardOptions& options, std::mt19937_64& random, DType dtype)
    : Layer(make_core<layers::FeedForward>({"FeedForward", options.width, options.width}, options,
                                           random, dtype)) {}

MultiHeadAttention::MultiHeadAttention(const MultiHeadAttentionOptions& options,
                                       std::mt19937_64& random, DType dtype)
    : Layer(
          make_core<layers::MultiHeadAttention>({"MultiHeadAttention", options.width, options.width,
                                                 options.source_width.value_or(options.width)},
                                                options, random, dtype)) {}

ResidualBlock::ResidualBlock(const ResidualBlockOptions& options, std::mt19937_64& random,
                             DType dtype)
    : Layer(make_core<layers::ResidualBlock>(
          {"ResidualBlock", options.attention.width, options.attention.width},
          layers::BlockSpec{options.attention, options.feed_forward, options.norm,
                            options.pre_norm},
          random, dtype)) {}

}  // namespace regard
