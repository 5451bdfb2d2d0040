#include "regard/trainer.h"

#include "layers/training/loss.h"
#include "layers/view_rows.h"
#include "model/files/tensors.h"
#include "model/training/trainer_state.h"

namespace regard {
namespace model {
namespace {

TrainerOptions checked(const Checker& check, TrainerOptions options) {
  check.in_range("vocabulary", options.vocabulary, 1, layers::max_width);
  check.in_range("layers", options.layers, 1, most_layers);
  check.in_range("max_length", options.max_length, 1, layers::max_rows);
  layers::check_options(check, MultiHeadAttentionOptions{.width = options.width,
                                                         .heads = options.heads,
                                                         .kv_heads = options.kv_heads,
                                                         .rotary = Rotary{}});
  options.kv_heads = options.kv_heads.value_or(options.heads);
  options.hidden = options.hidden.value_or(3 * options.width);
  check.in_range("hidden", *options.hidden, 1, layers::max_width);
  check_metadata(check, options.metadata);
  return options;
}

std::string config_text(const TrainerOptions& options) {
  std::string text = R"({
  "architectures": ["LlamaForCausalLM"],
  "model_type": "llama",
  "dtype": "float32",
  "hidden_act": "silu",
  "rms_norm_eps": 1e-05,
  "rope_theta": 10000.0,
  "tie_word_embeddings": true,
  "bos_token_id": null,
  "eos_token_id": null)";
  for (const auto& [key, value] : {std::pair("vocab_size", options.vocabulary),
                                   {"hidden_size", options.width},
                                   {"intermediate_size", *options.hidden},
                                   {"num_hidden_layers", options.layers},
                                   {"num_attention_heads", options.heads},
                                   {"num_key_value_heads", *options.kv_heads},
                                   {"max_position_embeddings", options.max_length}}) {
    text.append(",\n  \"").append(key).append("\": ").append(std::to_string(value));
  }
  return text + "\n}\n";
}

/// The loss on a batch. If the pass trains, its gradient is added to the weights'.
double run_batch(const Checker& check, const Network& network, Pass& pass, const ConstView& given) {
  check.well_formed("batch", given);
  check.integer("batch", given);
  if (given.rank() != 2 || given.shape()[0] < 1 || given.shape()[1] < 2) {
    check.refuse("batch has shape ", given.shape(), ", expected (B, L + 1), of at least (1, 2)");
  }
  check.in_range("the number of tokens", element_count(given.shape()), 0, layers::max_rows);
  const Dims shape{given.shape()[0], given.shape()[1] - 1};
  const auto from_column = [&](int64_t column) {
    const auto* first = static_cast<const std::byte*>(given.data()) +
                        column * given.strides()[1] * size_of(given.dtype());
    return layers::copy_integers(pass, {first, given.dtype(), shape, given.strides()});
  };
  const Integers ids = from_column(0);
  const Integers targets = from_column(1);
  const Integers offsets = layers::even_offsets(pass, shape[0], shape[1]);
  network.check(check, ids, offsets);
  network.check(check, targets, offsets);

  Batch batch(pass, offsets);
  Network::Saved saved;
  const Matrix states = network.states(pass, ids, batch, {batch.offsets}, &saved);
  const Matrix logits = pass.temporary(states.rows, network.architecture().embedding.vocabulary);
  network.logits(pass, states, logits);
  const double loss =
      layers::cross_entropy(pass, logits, targets, pass.trains() ? logits : Matrix{});
  if (pass.trains()) network.backward(pass, ids, batch, saved, states, logits);
  return loss;
}

}  // namespace
}  // namespace model

Trainer::State::State(const Checker& check, const TrainerOptions& given,
                      layers::WeightSet::ChooseFormat choose)
    : options(model::checked(check, given)),
      config(model::config_text(options)),
      weights(std::make_shared<layers::WeightSet>(std::move(choose))),
      network(model::read_architecture({check, "the model", config}), *weights),
      optimiser(check, options.optimiser) {
  weights->allocate();
  for (layers::Weights& each : weights->all()) optimiser.add({weights, &each});
}

Trainer::Trainer(std::unique_ptr<State> state) : state_(std::move(state)) {}

Trainer::Trainer(const TrainerOptions& options)
    : Trainer(
          std::make_unique<State>(Checker("Trainer"), options, layers::all_of(formats::float32))) {
  std::mt19937_64 random(options.seed);
  for (const layers::Weights& each : state_->weights->all()) each.initialise(random);
}

Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

const TrainerOptions& Trainer::options() const {
  return state_->options;
}

int64_t Trainer::steps() const {
  return state_->optimiser.steps();
}

double Trainer::loss(const ConstView& batch, Executor* executor) const {
  layers::Pass pass(executor);
  return model::run_batch(Checker("Trainer.loss"), state_->network, pass, batch);
}

double Trainer::step(const ConstView& batch, double learning_rate, Executor* executor) {
  const Checker check("Trainer.step");
  check.between("learning_rate", learning_rate, 0, 1e30);
  const Stack::Scope scope(state_->tape);
  layers::Pass pass(executor, &state_->tape);
  double loss = 0;
  try {
    loss = model::run_batch(check, state_->network, pass, batch);
  } catch (...) {
    state_->optimiser.clear_gradients();
    throw;
  }
  if (!std::isfinite(state_->optimiser.step(pass, learning_rate))) {
    check.refuse(
        "the gradient of step ", steps() + 1,
        " is not finite: the run has diverged, so start afresh with a lower learning rate");
  }
  return loss;
}

void Trainer::save_model(const std::filesystem::path& folder) const {
  const model::Architecture& architecture = state_->network.architecture();
  std::vector<TensorInfo> tensors;
  for (const layers::Weights& each : state_->weights->all()) {
    for (const model::Naming& naming : architecture.names) {
      if (const std::optional<std::string> name = model::their_name(naming, each.name())) {
        tensors.push_back(
            {std::string(architecture.bodies[0]) + *name, DType::float32, each.shape()});
      }
    }
  }
  SafetensorsWriter file(folder / "model.safetensors", {{"format", "pt"}}, tensors);
  for (const layers::Weights& each : state_->weights->all()) {
    model::write_tensor(file, each, each.values());
  }
  ReplacingFile config(folder / "config.json");
  config.write(0, std::as_bytes(std::span(state_->config)));
  file.commit();
  config.commit();
}

}  // namespace regard
