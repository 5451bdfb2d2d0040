// Each family's forward pass in float64, by the names that Transformers gives its weights.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "support/tensor.h"

namespace regard::test {

/// It makes up each weight when it first needs it.
class PlainModel {
 public:
  using Rows = std::vector<Values>;
  static constexpr int64_t vocabulary = 37;
  static constexpr int64_t width = 24;

  /// `family` is a model_type, and `dtype` the type of its file.
  PlainModel(std::string family, DType dtype) : family_(std::move(family)), dtype_(dtype) {}

  Rows states(std::span<const int64_t> ids);
  Values logits(std::span<const int64_t> ids);
  /// `more` has further members of config.json, each with a comma before it.
  void save(const std::filesystem::path& folder, const std::string& more = "");

 private:
  struct Weight {
    Dims shape;
    Values values;
  };
  const Values& weight(const std::string& name, const Dims& shape);
  Rows embed(const std::string& name, int64_t count, std::span<const int64_t> ids);
  Rows linear(const Rows& x, const std::string& name, int64_t outputs, bool bias);
  Rows norm(Rows x, const std::string& name);

  Rows gpt2(std::span<const int64_t> ids);
  Rows bert(std::span<const int64_t> ids);
  Rows llama(std::span<const int64_t> ids);
  bool is_llama() const { return family_ == "llama" || family_ == "qwen2"; }

  std::string family_;
  DType dtype_;
  Random random_{1};
  std::map<std::string, Weight> weights_;
};

}  // namespace regard::test
