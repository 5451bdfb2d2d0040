#include "support/targets.h"

#include <algorithm>
#include <cstdlib>

#include "base/os/system.h"

namespace regard::cpu {
extern const Target modelled_avx512_target;
extern const Target modelled_avx512_bf16_target;
}  // namespace regard::cpu

namespace regard::test {

std::vector<TestedTarget> tested_targets() {
  std::vector<TestedTarget> targets;
  for (const cpu::Target* target : cpu::available_targets()) {
    targets.push_back({.name = std::string(target->name), .target = target, .modelled = false});
  }
#ifdef REGARD_TEST_MODELS
  if (!environment("REGARD_TEST_WIDEST").empty()) return targets;  // No models within an emulator.
  for (const cpu::Target* model :
       {&cpu::modelled_avx512_target, &cpu::modelled_avx512_bf16_target}) {
    if (std::ranges::count(targets, model->name, &TestedTarget::name) == 0) {
      targets.push_back(
          {.name = std::string(model->name) + "_model", .target = model, .modelled = true});
    }
  }
#endif
  return targets;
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
  target_ = *GetParam().target;
  kernels_ = *target_.kernels;
  if (GetParam().strips_only) kernels_.decode.most_rows = 0;
  target_.kernels = &kernels_;
  cpu::use_target(target_);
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
