#include "attention/mask/block_builder.h"

namespace regard {

BlockBuilder::BlockBuilder(const Checker& check, const Dims& shape) : shape_(shape) {
  check.in_range("the number of queries", shape[2], 0, max_length);
  check.in_range("the number of keys", shape[3], 0, max_length);
  check.in_range("the number of heads", shape[1], 1, max_length);
  check.in_range("the number of sequences", shape[0], 1, max_length / shape[1]);
  starts_.reserve(shape[0] * shape[1] * ceil_div(shape[2], BlockTable::side) + 1);
  Pattern all;
  all.fill(~KeyBits{0});
  patterns_[all] = BlockTable::full;
}

void BlockBuilder::add(int64_t begin, int64_t end, Pattern pattern) {
  if (begin >= end) return;
  if (begin < end - 1 && end == tiles()) {  // The last tile may be short.
    add(begin, end - 1, pattern);
    begin = end - 1;
  }
  const KeyBits keys = key_bits(0, shape_[3] - begin * BlockTable::side);
  KeyBits any = 0;
  KeyBits all = keys;
  for (int index = 0; index < queries_; ++index) {
    any |= pattern[index] &= keys;
    all &= pattern[index];
  }
  if (any == 0) return;
  if (all == keys) return add_full(begin, end);
  std::fill(pattern.begin() + queries_, pattern.end(), 0);
  add_run({begin, end, patterns_.try_emplace(pattern, std::ssize(patterns_)).first->second});
}

void BlockBuilder::add_run(const BlockTable::Run& run) {
  if (run.begin >= run.end) return;
  if (std::ssize(runs_) > starts_.back() && runs_.back().end == run.begin &&
      runs_.back().pattern == run.pattern) {
    runs_.back().end = run.end;
  } else {
    runs_.push_back(run);
  }
}

BlockMask BlockBuilder::finish() const {
  const int64_t first_run = BlockTable::count + std::ssize(starts_);
  const int64_t first_pattern = first_run + 3 * std::ssize(runs_);
  const int64_t size = first_pattern + std::ssize(patterns_) * BlockTable::side;
  const auto words = std::make_shared<std::vector<int64_t>>(shape_.begin(), shape_.end());
  words->reserve(size);
  words->insert(words->end(), {first_run, first_pattern, size});
  words->insert(words->end(), starts_.begin(), starts_.end());
  for (const auto& [begin, end, pattern] : runs_)
    words->insert(words->end(), {begin, end, pattern});
  words->resize(size);
  for (const auto& [pattern, number] : patterns_) {
    std::ranges::copy(pattern, words->begin() + first_pattern + number * BlockTable::side);
  }
  return BlockMaskAccess::wrap({words, words->data()});
}

}  // namespace regard
