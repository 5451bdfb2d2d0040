#include "support/targets.h"

#include <algorithm>
#include <cstdlib>

#include "base/os/system.h"

namespace regard::cpu {
extern const Target modelled_avx_vnni_target;
extern const Target modelled_avx512_target;
extern const Target modelled_avx512_vnni_target;
extern const Target modelled_avx512_bf16_target;
}  // namespace regard::cpu

namespace regard::test {
namespace {

std::vector<TestedTarget> targets_with(bool integer_products) {
  std::vector<TestedTarget> tested;
  const auto add = [&](const cpu::Path& path, bool modelled) {
    const auto is_wanted = [&](const cpu::ProductRow& row) {
      return integer_products
                 ? std::holds_alternative<const cpu::IntegerProducts*>(row.product)
                 : std::holds_alternative<const cpu::TileProducts<float>*>(row.product);
    };
    if (std::ranges::none_of(path.targets().front()->products, is_wanted)) return;
    tested.push_back({std::string(path.name()) + (modelled ? "_model" : ""), path, modelled});
  };
  const std::vector<const cpu::Target*> available = cpu::available_targets();
  for (auto first = available.begin(); first != available.end(); ++first) {
    add(cpu::Path({first, available.end()}), false);
  }
#ifdef REGARD_TEST_MODELS
  if (!environment("REGARD_TEST_WIDEST").empty()) return tested;  // No models within an emulator.
  const std::vector<const cpu::Target*> models{&cpu::modelled_avx512_bf16_target,
                                               &cpu::modelled_avx512_vnni_target,
                                               &cpu::modelled_avx512_target,
                                               &cpu::modelled_avx_vnni_target,
                                               &cpu::avx2_target,
                                               &cpu::scalar_target};
  for (auto first = models.begin(); first != models.end(); ++first) {
    if (std::ranges::count(available, (*first)->name, &cpu::Target::name) == 0) {
      add(cpu::Path({first, models.end()}), true);
    }
  }
#endif
  return tested;
}

}  // namespace

std::vector<TestedTarget> tested_targets() {
  return targets_with(false);
}

std::vector<TestedTarget> tested_integer_targets() {
  return targets_with(true);
}

std::vector<TestedTarget> tested_kernels() {
  std::vector<TestedTarget> targets = tested_targets();
  for (TestedTarget tested : tested_targets()) {
    tested.name += "_strips";
    tested.strips_only = true;
    targets.push_back(tested);
  }
  return targets;
}

void OnEveryTarget::SetUp() {
  const cpu::Path& given = GetParam().path;
  base_ = given.base();
  kernels_ = kernels();
  if (GetParam().strips_only) kernels_.decode.most_rows = 0;
  base_.kernels = &kernels_;
  std::vector<const cpu::Target*> targets = given.targets();
  std::ranges::replace(targets, &given.base(), &base_);
  cpu::use_path(&path_.emplace(targets));
}

bool light_effort() {
  return environment("REGARD_TEST_EFFORT") == "light";
}

int OnEveryTarget::cases(int full) {
  const auto factor =
      static_cast<int>(std::strtol(environment("REGARD_TEST_EFFORT").c_str(), nullptr, 10));
  if (light_effort()) return std::max(full / 16, 2);
  return std::max(factor, 1) * (GetParam().modelled ? full / 3 : full);
}

}  // namespace regard::test
