// How well one long sequence fills 64 threads, worked out from the planner's own tasks. A tile
// costs its scored pairs, and each worker claims the next task when it is free.
#include <gtest/gtest.h>

#include <queue>

#include "attention/call.h"
#include "attention/plan/key_split.h"
#include "attention/tile/tile_walk.h"
#include "support/targets.h"

namespace regard::test {
namespace {

ON_EVERY_TARGET(Balance);

constexpr int many_workers = 64;

/// With `in_turn`, a task ends no tile before the earlier tasks of its head have.
template <class AnyPlan>
double busy_share(const AnyPlan& plan, const Classifier& classifier, bool in_turn) {
  std::priority_queue<double, std::vector<double>, std::greater<>> free_at(
      {}, std::vector<double>(many_workers));
  std::vector<double> passed;
  double work = 0;
  double end = 0;
  for (int64_t task = 0; task < plan.tasks(); ++task) {
    const QueryBlock block = plan.block(task);
    if (block.count == 0) continue;
    if (block.rank == 0) passed.assign(ceil_div(block.sequence.key_len, cpu::tile_keys), 0);
    double time = free_at.top();
    free_at.pop();
    for (TileWalk tile(classifier, block); tile.advance();) {
      double pairs = 0;
      for (int index = 0; index < block.count; ++index) {
        pairs += std::max(tile.classes[index].keys.size(), 0) * block.strips[index].rows;
      }
      work += pairs;
      time += pairs;
      if (in_turn) {  // Adding to the shared sums takes about a twentieth of a tile's time.
        double& turn = passed[tile.first_key / cpu::tile_keys];
        time = turn = std::max(time, turn + pairs / 20);
      }
    }
    free_at.push(time);
    end = std::max(end, time);
  }
  return work / end / many_workers;
}

double busy_share(int64_t heads, int64_t kv_heads, int64_t queries, int64_t keys, bool backward) {
  const float zero = 0;
  const ConstView q(&zero, {heads, queries, 128}, {0, 0, 0});
  const ConstView k(&zero, {kv_heads, keys, 128}, {0, 0, 0});
  const Call call(Checker("test"), {.q = q, .k = k, .v = k}, {.causal = true});
  const Problem& problem = call.problem();
  const auto kernels = cpu::tile_kernels<float>(formats::float32, formats::float32);
  std::vector<std::byte> memory(1 << 20);
  Arena arena(memory.data());
  const Classifier classifier(problem, kernels.strip_rows, arena);
  if (backward) return busy_share(backward_plan(problem, kernels), classifier, true);
  const Plan plan = forward_plan(problem, kernels, many_workers);
  const auto no_bytes = [](const Problem&, const QueryBlock&) { return int64_t{0}; };
  return busy_share(KeySplit(problem, plan, classifier, many_workers, no_bytes, arena), classifier,
                    false);
}

TEST_P(Balance, OneLongSequenceFills64Threads) {
  const std::pair<const char*, double> shares[] = {
      {"forward", busy_share(4, 1, 8192, 8192, false)},
      {"backward", busy_share(4, 1, 8192, 8192, true)},
      {"forward, one head", busy_share(1, 1, 16384, 16384, false)},
      {"backward, one head", busy_share(1, 1, 16384, 16384, true)},
      {"decode", busy_share(32, 8, 1, 32768, false)},
      {"decode, one KV head", busy_share(4, 1, 1, 32768, false)}};
  for (const auto& [name, share] : shares) {
    if (GetParam().name == cpu::available_targets().front()->name)
      std::cout << name << ": " << share << '\n';
    EXPECT_GT(share, 0.85) << name;
  }
}

}  // namespace
}  // namespace regard::test
