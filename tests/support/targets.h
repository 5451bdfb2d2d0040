// Running a test on every instruction set.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <vector>

#include "cpu/path.h"

namespace regard::test {

struct TestedTarget {
  std::string name;
  cpu::Path path;
  bool modelled;
  bool strips_only = false;  // Without the decode kernels, which take all small inputs.
};

inline std::ostream& operator<<(std::ostream& stream, const TestedTarget& tested) {
  return stream << tested.name;
}

/// The targets that this CPU runs, and software models of those that it does not. One that adds
/// only integer products is not among them.
std::vector<TestedTarget> tested_targets();

/// The same for the targets that have integer products.
std::vector<TestedTarget> tested_integer_targets();

/// Each of those, with and without its decode kernels.
std::vector<TestedTarget> tested_kernels();

/// Whether REGARD_TEST_EFFORT=light asks for fewer and smaller cases, as under an emulator.
bool light_effort();

class OnEveryTarget : public testing::TestWithParam<TestedTarget> {
 protected:
  void SetUp() override;
  void TearDown() override { cpu::use_path(nullptr); }

  static const cpu::Kernels<float>& kernels() { return *GetParam().path.base().kernels; }
  static bool light() { return light_effort() || GetParam().modelled; }

  /// How many of `full` random cases to run. REGARD_TEST_EFFORT=<n> multiplies it for a long run.
  static int cases(int full);

 private:
  std::optional<cpu::Path> path_;
  cpu::Target base_{};
  cpu::Kernels<float> kernels_{};
};

}  // namespace regard::test

// NOLINTBEGIN(bugprone-macro-parentheses): Suite is a name.
#define REGARD_SUITE_ON(Suite, targets) \
  using Suite = OnEveryTarget;          \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(targets), testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)
#define ON_EVERY_TARGET(Suite) REGARD_SUITE_ON(Suite, tested_targets())
#define ON_EVERY_INTEGER_TARGET(Suite) REGARD_SUITE_ON(Suite, tested_integer_targets())
#define ON_EVERY_KERNEL(Suite) REGARD_SUITE_ON(Suite, tested_kernels())
