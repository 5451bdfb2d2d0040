#include "regard/executor.h"

#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <atomic>
#include <chrono>
#include <thread>

#include "support/case.h"
#include "support/errors.h"

namespace regard::test {
namespace {

using namespace std::chrono_literals;

template <class Function>
void on_workers(int workers, Function function) {
  default_executor().run(
      workers,
      [](void* context, int worker) noexcept { (*static_cast<Function*>(context))(worker); },
      &function);
}

/// True only if `workers` threads are in the job at the same moment.
bool meet(int workers) {
  std::atomic<int> arrived = 0;
  std::atomic<bool> met = true;
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  on_workers(workers, [&](int /*worker*/) {
    ++arrived;
    while (arrived < workers && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    }
    if (arrived < workers) met = false;
  });
  return met;
}

class Pool : public testing::Test {
 protected:
  void SetUp() override { set_num_threads(4); }
  void TearDown() override { set_num_threads(before_); }

 private:
  int before_ = default_executor().worker_count();
};

TEST_F(Pool, RunsItsWorkersAtOnceEvenAfterSleeping) {
  EXPECT_TRUE(meet(4));
  std::this_thread::sleep_for(20ms);
  EXPECT_TRUE(meet(4));
}

TEST_F(Pool, CallsEachWorkerOnceForConcurrentCallers) {
  std::vector<std::jthread> callers;
  for (int workers = 1; workers <= 5; ++workers) {
    callers.emplace_back([workers] {
      std::vector<int> calls(workers);
      for (int round = 0; round < 300; ++round) {
        on_workers(workers, [&](int worker) { ++calls[worker]; });
      }
      EXPECT_EQ(calls, std::vector<int>(workers, 300));
    });
  }
}

TEST_F(Pool, GivesConcurrentAndNestedCallersTheirOwnResults) {
  Random random(1);
  std::vector<Case> calls;
  std::vector<Values> expected;
  for (int64_t length = 90; length < 94; ++length) {
    calls.push_back(normal_inputs(
        random, {.heads = 2, .query_len = length, .key_len = length, .head_dim = 32}));
    expected.push_back(calls.back().run(&serial_executor()).out);
  }
  on_workers(4, [&](int worker) {
    for (int round = 0; round < 3; ++round) {
      EXPECT_TRUE(identical(calls[worker].run().out, expected[worker]));
    }
  });
}

#ifndef _WIN32
TEST_F(Pool, IsRebuiltAfterAForkInTheMiddleOfAJob) {
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) on_workers(3, [](int /*worker*/) {});
  });
  for (int round = 0; round < 20; ++round) {
    ASSERT_TRUE(meet(4));
    const pid_t child = fork();
    if (child == 0) {
      alarm(100);
      _exit(meet(4) ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0);
  }
}
#endif

TEST_F(Pool, RefusesASizeOutOfRange) {
  EXPECT_EQ(refusal([] { set_num_threads(0); }),
            "set_num_threads: the count is 0, expected 1 to 4096");
  EXPECT_EQ(default_executor().worker_count(), 4);
}

}  // namespace
}  // namespace regard::test
