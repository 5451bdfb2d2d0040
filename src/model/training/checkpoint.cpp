// A trainer's checkpoint. docs/models.md gives its format.
#include <charconv>

#include "base/files/own_format.h"
#include "model/files/tensors.h"
#include "model/training/trainer_state.h"

namespace regard {
namespace model {
namespace {

constexpr OwnFormat checkpoint_format{"regard-checkpoint", "checkpoint", 1};

/// Calls `visit(key, field)` for each of the options that are always there.
template <class Options, class Visit>
void each_option(Options& options, const Visit& visit) {
  visit("vocabulary", options.vocabulary);
  visit("width", options.width);
  visit("layers", options.layers);
  visit("heads", options.heads);
  visit("kv_heads", *options.kv_heads);
  visit("hidden", *options.hidden);
  visit("max_length", options.max_length);
  visit("seed", options.seed);
  visit("beta1", options.optimiser.beta1);
  visit("beta2", options.optimiser.beta2);
  visit("epsilon", options.optimiser.epsilon);
  visit("weight_decay", options.optimiser.weight_decay);
}

/// The shortest text that reads back as the same number.
template <class Number>
std::string exact_text(Number number) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), number).ptr};
}

/// Calls `visit(name, weights, array)` for each tensor.
template <class Visit>
void each_tensor(const layers::Optimiser& optimiser, const Visit& visit) {
  for (const auto& [weights, means, squares] : optimiser.entries()) {
    visit("weights." + weights->name(), *weights, weights->values());
    visit("means." + weights->name(), *weights, {means.get(), DType::float32});
    visit("squares." + weights->name(), *weights, {squares.get(), DType::float32});
  }
}

}  // namespace
}  // namespace model

void Trainer::save(const std::filesystem::path& path) const {
  using layers::Weights;
  Metadata metadata = model::checkpoint_format.metadata(options().metadata);
  const auto put = [&](const char* key, auto value) { metadata[key] = model::exact_text(value); };
  model::each_option(options(), put);
  if (options().optimiser.max_norm) put("max_norm", *options().optimiser.max_norm);
  put("steps", steps());

  std::vector<TensorInfo> tensors;
  model::each_tensor(state_->optimiser,
                     [&](const std::string& name, const Weights& weights, const Weights::Array&) {
                       tensors.push_back({name, DType::float32, weights.shape()});
                     });
  SafetensorsWriter file(path, metadata, tensors);
  model::each_tensor(state_->optimiser,
                     [&](const std::string&, const Weights& weights, const Weights::Array& array) {
                       model::write_tensor(file, weights, array);
                     });
  file.commit();
}

Trainer Trainer::load(const std::filesystem::path& path) {
  using layers::Weights;
  const Checker check("Trainer.load");
  OwnFile file(check, path, model::checkpoint_format);
  TrainerOptions options{.kv_heads = 0, .hidden = 0, .optimiser = {}, .metadata = file.users()};
  model::each_option(options, [&]<class Number>(const char* key, Number& field) {
    field = file.number<Number>(key);
  });
  if (file.metadata().contains("max_norm")) {
    options.optimiser.max_norm = file.number<double>("max_norm");
  }
  const auto steps = file.number<int64_t>("steps");
  if (steps > int64_t{1} << 62) file.refuse("is damaged: it has ", steps, " steps");

  auto state = std::make_unique<State>(
      check, options, [&](const std::string& name, const Dims& shape) -> const Format& {
        for (const char* kind : {"weights.", "means.", "squares."}) {
          file.expect({kind + name, DType::float32, shape});
        }
        return formats::float32;
      });
  for (const Weights& weights : state->weights->all()) weights.clear_padding();
  model::each_tensor(state->optimiser, [&](const std::string& name, const Weights& weights,
                                           const Weights::Array& array) {
    const model::Destination destination{&weights, array};
    model::read_tensor(file, name, false, {&destination, 1});
  });
  state->optimiser.set_steps(steps);
  return Trainer(std::move(state));
}

}  // namespace regard
