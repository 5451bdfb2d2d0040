#include "attention/plan/key_split.h"

#include <algorithm>
#include <new>

namespace regard {
/// Of one KV head.
double KeySplit::cost(const Sequence& sequence) const {
  const KeyRange reach = classifier_.reach(sequence, 0, sequence.query_len - 1);
  return static_cast<double>(sequence.query_len) *
         static_cast<double>(std::max<int64_t>(reach.end - reach.begin, 0));
}

bool KeySplit::is_heavy(const QueryBlock& block) const {
  return block.count > 0 && may_split(problem_, block.sequence) &&
         cost(block.sequence) * plan_.block_heads() >
             largest_cost_ * static_cast<double>(block.siblings) &&
         block.chunks().count(classifier_.reach(block)) > 1;
}

template <class Visit>
void KeySplit::for_each_heavy_block(const Visit& visit) const {
  for (int64_t index = 0; index < problem_.sequences(); ++index) {
    const Sequence sequence(problem_, index);
    if (!may_split(problem_, sequence) || cost(sequence) * plan_.block_heads() <= largest_cost_) {
      continue;  // None of its blocks can be heavy.
    }
    for (int64_t task = plan_.first_task(index); task < plan_.first_task(index + 1); ++task) {
      if (const QueryBlock block = plan_.block(task); is_heavy(block)) visit(block);
    }
  }
}

KeySplit::KeySplit(const Problem& problem, const Plan& plan, const Classifier& classifier,
                   int workers, int64_t (*result_bytes)(const Problem&, const QueryBlock&),
                   Arena& arena)
    : problem_(problem), plan_(plan), classifier_(classifier) {
  if (workers == 1 || plan.is_fixed() || problem.key_len <= shortest_chunk) return;
  double total = 0;
  for (int64_t index = 0; index < problem.sequences(); ++index) total += cost({problem, index});
  largest_cost_ = total * static_cast<double>(problem.kv_heads) /
                  static_cast<double>(workers * tasks_per_worker);

  int64_t count = 0;
  for_each_heavy_block([&](const QueryBlock& /*block*/) { ++count; });
  if (count == 0) return;
  Heavy* next = arena.take<Heavy>(count);
  if (next != nullptr) heavy_ = {next, next + count};
  int64_t bytes = 0;
  for_each_heavy_block([&](const QueryBlock& block) {
    const int64_t parts = block.chunks().count(classifier.reach(block));
    const int64_t part_bytes = result_bytes(problem, block);
    if (next != nullptr) new (next++) Heavy{block.task, parts_, parts, bytes, part_bytes, parts};
    parts_ += parts;
    bytes += parts * part_bytes;
  });
  results_ = arena.take<std::byte>(bytes);
}

KeySplit::Heavy* KeySplit::whole_of(int64_t task) const {
  if (task < plan_.tasks()) return nullptr;
  return &*std::ranges::partition_point(
      heavy_, [&](const Heavy& whole) { return part_of(whole, task) >= whole.parts; });
}

QueryBlock KeySplit::block(int64_t task) const {
  const Heavy* whole = whole_of(task);
  QueryBlock block = plan_.block(whole != nullptr ? whole->task : task);
  if (whole != nullptr) {
    const Chunks chunks = block.chunks();
    const int64_t chunk = chunks.index(classifier_.reach(block).begin) + part_of(*whole, task);
    block.keys = {.begin = chunks.first_key(chunk), .end = chunks.first_key(chunk + 1)};
    block.task = task;
  } else if (parts_ > 0 && is_heavy(block)) {
    block.count = 0;
  }
  return block;
}

}  // namespace regard
