// Running a test on every instruction set.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "cpu/target.h"

namespace regard::test {

struct TestedTarget {
  std::string name;
  const cpu::Target* target;
  bool modelled;
};

inline std::ostream& operator<<(std::ostream& stream, const TestedTarget& tested) {
  return stream << tested.name;
}

/// The targets that this CPU runs, and software models of those that it does not.
std::vector<TestedTarget> tested_targets();

/// Whether REGARD_TEST_EFFORT=light asks for fewer and smaller cases, as under an emulator.
bool light_effort();

class OnEveryTarget : public testing::TestWithParam<TestedTarget> {
 protected:
  void SetUp() override { cpu::use_target(*GetParam().target); }
  void TearDown() override { cpu::use_target(*cpu::available_targets().front()); }

  static bool light() { return light_effort() || GetParam().modelled; }

  /// How many of `full` random cases to run. REGARD_TEST_EFFORT=<n> multiplies it for a long run.
  static int cases(int full);
};

}  // namespace regard::test

#define ON_EVERY_TARGET(Suite)                                             \
  using Suite = OnEveryTarget;                                             \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(tested_targets()), \
                           testing::PrintToStringParamName())
