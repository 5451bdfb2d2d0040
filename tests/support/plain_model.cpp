#include "support/plain_model.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "base/files/safetensors.h"
#include "support/files.h"

namespace regard::test {
namespace {

using PlainRows = PlainModel::Rows;
constexpr int64_t plain_layers = 2;
constexpr int64_t plain_head_dim = 6;
constexpr int64_t plain_hidden = 40;
constexpr int64_t plain_window = 100;

PlainRows combined(PlainRows x, const PlainRows& y, double (*function)(double, double)) {
  for (std::size_t row = 0; row < x.size(); ++row) {
    std::ranges::transform(x[row], y[row], x[row].begin(), function);
  }
  return x;
}

PlainRows added(const PlainRows& x, const PlainRows& y) {
  return combined(x, y, [](double a, double b) { return a + b; });
}

PlainRows exact_gelu(const PlainRows& x) {
  return combined(x, x,
                  [](double a, double) { return a * std::erfc(-a / std::numbers::sqrt2) / 2; });
}

PlainRows columns_of(const PlainRows& x, int64_t first, int64_t count) {
  PlainRows part;
  for (const Values& row : x) part.emplace_back(&row[first], &row[first] + count);
  return part;
}

PlainRows rotated(PlainRows x) {
  constexpr int half = plain_head_dim / 2;
  for (int64_t token = 0; token < std::ssize(x); ++token) {
    for (int64_t at = 0; at < std::ssize(x[token]); ++at) {
      if (at % plain_head_dim >= half) continue;
      const double angle =
          static_cast<double>(token) * std::pow(1e4, -static_cast<double>(at % half) / half);
      const double a = x[token][at];
      const double b = x[token][at + half];
      x[token][at] = a * std::cos(angle) - b * std::sin(angle);
      x[token][at + half] = b * std::cos(angle) + a * std::sin(angle);
    }
  }
  return x;
}

PlainRows attended(const PlainRows& q, const PlainRows& k, const PlainRows& v, bool causal) {
  const int64_t group = std::ssize(q[0]) / std::ssize(k[0]);
  PlainRows out(q.size(), Values(q[0].size()));
  for (std::size_t i = 0; i < q.size(); ++i) {
    for (int64_t head = 0; head < std::ssize(q[0]) / plain_head_dim; ++head) {
      const int64_t own = head * plain_head_dim;
      const int64_t shared = head / group * plain_head_dim;
      double sum = 0;
      for (std::size_t j = 0; j < (causal ? i + 1 : k.size()); ++j) {
        const double dot =
            std::inner_product(&q[i][own], &q[i][own] + plain_head_dim, &k[j][shared], 0.0);
        const double weight = std::exp(dot / std::sqrt(plain_head_dim));
        sum += weight;
        for (int d = 0; d < plain_head_dim; ++d) out[i][own + d] += weight * v[j][shared + d];
      }
      for (int d = 0; d < plain_head_dim; ++d) out[i][own + d] /= sum;
    }
  }
  return out;
}

std::vector<int64_t> counted_from(int64_t first, std::size_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

}  // namespace

const Values& PlainModel::weight(const std::string& name, const Dims& shape) {
  if (!weights_.contains(name)) {
    weights_[name] = {shape, Tensor(dtype_, shape, [&] { return random_.normal() / 3; }).values()};
  }
  return weights_[name].values;
}

PlainRows PlainModel::embed(const std::string& name, int64_t count, std::span<const int64_t> ids) {
  const Values& table = weight(name + ".weight", {count, width});
  Rows rows;
  for (const int64_t id : ids) rows.emplace_back(&table[id * width], &table[id * width] + width);
  return rows;
}

PlainRows PlainModel::linear(const Rows& x, const std::string& name, int64_t outputs, bool bias) {
  const int64_t inputs = std::ssize(x[0]);
  const bool transposed = name.find(".c_") != std::string::npos;  // GPT-2's Conv1D.
  const Values& matrix =
      weight(name + ".weight", transposed ? Dims{inputs, outputs} : Dims{outputs, inputs});
  Rows y(x.size(), bias ? weight(name + ".bias", {outputs}) : Values(outputs));
  for (std::size_t row = 0; row < x.size(); ++row) {
    for (int64_t out = 0; out < outputs; ++out) {
      for (int64_t in = 0; in < inputs; ++in) {
        y[row][out] += x[row][in] * matrix[transposed ? in * outputs + out : out * inputs + in];
      }
    }
  }
  return y;
}

PlainRows PlainModel::norm(Rows x, const std::string& name) {
  const Values& gain = weight(name + ".weight", {width});
  const Values shift = is_llama() ? Values(width) : weight(name + ".bias", {width});
  for (Values& row : x) {
    const double mean = is_llama() ? 0 : std::accumulate(row.begin(), row.end(), 0.0) / width;
    for (double& value : row) value -= mean;
    const double size =
        std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / width + 0.01);
    for (int64_t at = 0; at < width; ++at) row[at] = row[at] / size * gain[at] + shift[at];
  }
  return x;
}

PlainRows PlainModel::gpt2(std::span<const int64_t> ids) {
  Rows x = embed("transformer.wte", vocabulary, ids);
  x = added(x, embed("transformer.wpe", plain_window, counted_from(0, ids.size())));
  for (int layer = 0; layer < plain_layers; ++layer) {
    const std::string at = "transformer.h." + std::to_string(layer);
    const Rows all = linear(norm(x, at + ".ln_1"), at + ".attn.c_attn", 3 * width, true);
    const auto part = [&](int index) { return columns_of(all, index * width, width); };
    x = added(x,
              linear(attended(part(0), part(1), part(2), true), at + ".attn.c_proj", width, true));
    const Rows up = linear(norm(x, at + ".ln_2"), at + ".mlp.c_fc", plain_hidden, true);
    const Rows active = combined(up, up, [](double a, double) {
      return a * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (a + 0.044715 * a * a * a))) / 2;
    });
    x = added(x, linear(active, at + ".mlp.c_proj", width, true));
  }
  return norm(x, "transformer.ln_f");
}

PlainRows PlainModel::bert(std::span<const int64_t> ids) {
  const std::string body = family_ == "bert" ? "bert." : "roberta.";
  std::vector<int64_t> positions = counted_from(0, ids.size());
  // RoBERTa counts from after its padding id, 1, and passes over such tokens.
  for (int64_t at = 0, next = 2; family_ != "bert" && at < std::ssize(ids); ++at) {
    positions[at] = ids[at] == 1 ? 1 : next++;
  }
  Rows x = embed(body + "embeddings.word_embeddings", vocabulary, ids);
  x = added(x, embed(body + "embeddings.position_embeddings", plain_window, positions));
  x = added(x,
            embed(body + "embeddings.token_type_embeddings", 2, std::vector<int64_t>(ids.size())));
  x = norm(x, body + "embeddings.LayerNorm");
  for (int layer = 0; layer < plain_layers; ++layer) {
    const std::string at = body + "encoder.layer." + std::to_string(layer);
    const auto part = [&](const char* name) {
      return linear(x, at + ".attention.self." + name, width, true);
    };
    const Rows mixed = attended(part("query"), part("key"), part("value"), false);
    x = norm(added(x, linear(mixed, at + ".attention.output.dense", width, true)),
             at + ".attention.output.LayerNorm");
    const Rows active = exact_gelu(linear(x, at + ".intermediate.dense", plain_hidden, true));
    x = norm(added(x, linear(active, at + ".output.dense", width, true)), at + ".output.LayerNorm");
  }
  return x;
}

PlainRows PlainModel::llama(std::span<const int64_t> ids) {
  Rows x = embed("model.embed_tokens", vocabulary, ids);
  for (int layer = 0; layer < plain_layers; ++layer) {
    const std::string at = "model.layers." + std::to_string(layer);
    Rows normed = norm(x, at + ".input_layernorm");
    const auto part = [&](const char* name, int64_t outputs) {
      return linear(normed, at + name, outputs, family_ == "qwen2");
    };
    const Rows mixed = attended(rotated(part(".self_attn.q_proj", width)),
                                rotated(part(".self_attn.k_proj", width / 2)),
                                part(".self_attn.v_proj", width / 2), true);
    x = added(x, linear(mixed, at + ".self_attn.o_proj", width, false));
    normed = norm(x, at + ".post_attention_layernorm");
    const Rows gated =
        combined(linear(normed, at + ".mlp.gate_proj", plain_hidden, false),
                 linear(normed, at + ".mlp.up_proj", plain_hidden, false),
                 [](double gate, double up) { return gate / (1 + std::exp(-gate)) * up; });
    x = added(x, linear(gated, at + ".mlp.down_proj", width, false));
  }
  return norm(x, "model.norm");
}

PlainRows PlainModel::states(std::span<const int64_t> ids) {
  if (family_ == "gpt2") return gpt2(ids);
  return is_llama() ? llama(ids) : bert(ids);
}

Values PlainModel::logits(std::span<const int64_t> ids) {
  Rows x = states(ids);
  if (family_ == "gpt2" || is_llama()) {
    x = linear(x, is_llama() ? "lm_head" : "transformer.wte", vocabulary, false);
  } else {
    const bool own = family_ == "bert";
    x = exact_gelu(
        linear(x, own ? "cls.predictions.transform.dense" : "lm_head.dense", width, true));
    x = norm(x, own ? "cls.predictions.transform.LayerNorm" : "lm_head.layer_norm");
    x = linear(x, std::string(own ? "bert" : "roberta") + ".embeddings.word_embeddings", vocabulary,
               false);
    x = added(x,
              Rows(x.size(), weight(own ? "cls.predictions.bias" : "lm_head.bias", {vocabulary})));
  }
  Values flat;
  for (const Values& row : x) flat.insert(flat.end(), row.begin(), row.end());
  return flat;
}

void PlainModel::save(const std::filesystem::path& folder, const std::string& more) {
  logits(std::vector<int64_t>{0});
  const std::map<std::string, std::string> own{
      {"gpt2", R"("GPT2LMHeadModel"], "n_inner": 40, "layer_norm_epsilon": 0.01)"},
      {"bert", R"("BertForMaskedLM"], "intermediate_size": 40, "layer_norm_eps": 0.01)"},
      {"roberta", R"("RobertaForMaskedLM"], "intermediate_size": 40, "layer_norm_eps": 0.01)"},
      {"xlm-roberta",
       R"("XLMRobertaForMaskedLM"], "intermediate_size": 40, "layer_norm_eps": 0.01)"},
      {"llama", R"("LlamaForCausalLM"], "intermediate_size": 40, "rms_norm_eps": 0.01)"},
      {"qwen2", R"("Qwen2ForCausalLM"], "intermediate_size": 40, "rms_norm_eps": 0.01)"}};
  overwrite(
      folder / "config.json",
      R"({"vocab_size": 37, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4,)"
      R"( "max_position_embeddings": 100, "model_type": ")" +
          family_ + R"(", "architectures": [)" + own.at(family_) +
          (is_llama() ? R"(, "num_key_value_heads": 2)" : "") + more + "}");
  std::vector<TensorInfo> tensors;
  tensors.reserve(weights_.size());
  for (const auto& [name, each] : weights_) tensors.push_back({name, dtype_, each.shape});
  SafetensorsWriter file(folder / "model.safetensors", {}, tensors);
  for (const auto& [name, each] : weights_) {
    const Tensor tensor(dtype_, each.shape, each.values);
    file.write({static_cast<const std::byte*>(ConstView(tensor).data()),
                each.values.size() * size_of(dtype_)});
  }
  file.commit();
}

}  // namespace regard::test
