#include <gtest/gtest.h>

#include "regard/cuda.h"

namespace regard::test {
namespace {

TEST(CudaStream, ADeviceThatIsNotThereIsAnError) {
  EXPECT_THROW(CudaStream(1000, nullptr, {}), std::runtime_error);
}

}  // namespace
}  // namespace regard::test
