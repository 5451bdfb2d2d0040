// Random operations on a cache, beside a model of it that is made of plain arrays.
#include <algorithm>
#include <map>
#include <set>

#include "support/cache.h"
#include "support/case.h"
#include "support/files.h"
#include "support/targets.h"

namespace regard::test {
namespace {

class PlainCache {
 public:
  explicit PlainCache(Random& random) : random_(random), cache_(random_options(random)) {
    KVCacheOptions unlimited = options_;
    unlimited.max_bytes.reset();
    KVCache one(unlimited);
    extend(one, one.new_sequence(), 1, random);
    page_bytes_ = one.bytes_used();
  }

  void step() {
    if (sequences_.empty() || random_.chance(0.05)) {
      sequences_[cache_.new_sequence()].layers.resize(options_.layers);
      return;
    }
    const int64_t id =
        std::next(sequences_.begin(), random_.between(0, std::ssize(sequences_) - 1))->first;
    const double choice = random_.uniform();
    if (choice < 0.45) {
      append(id);
    } else if (choice < 0.6) {
      fork(id);
    } else if (choice < 0.75) {
      truncate(id);
    } else if (choice < 0.85) {
      cache_.release(id);
      sequences_.erase(id);
    } else if (choice < 0.9) {
      save_and_load();
    } else {
      attend(id);
    }
  }

  void check() const {
    std::vector<int64_t> ids;
    for (const auto& [id, sequence] : sequences_) {
      ids.push_back(id);
      for (int64_t layer = 0; layer < options_.layers; ++layer) {
        ASSERT_EQ(rows_of(read_all(cache_, id, layer)), sequence.layers[layer])
            << "sequence " << id;
      }
    }
    ASSERT_EQ(cache_.sequences(), ids);
    ASSERT_EQ(cache_.bytes_used(), pages_in_use() * page_bytes_);
  }

  void release_all() {
    for (const auto& [id, sequence] : sequences_) cache_.release(id);
    EXPECT_EQ(cache_.bytes_used(), 0);
  }

 private:
  using Rows = std::vector<Values>;  // For each token, all its keys and then all its values.

  struct Sequence {
    std::vector<Rows> layers;
    std::vector<int64_t> pages;  // Names, which sequences have in common where they share a page.

    int64_t shortest() const { return std::ssize(std::ranges::min(layers, {}, &Rows::size)); }
    bool even() const {
      return std::ssize(std::ranges::max(layers, {}, &Rows::size)) == shortest();
    }
  };

  static KVCacheOptions random_options(Random& random) {
    return {
        .layers = random.between(1, 2),
        .kv_heads = random.between(1, 2),
        .head_dim = random.pick({3, 16, 20}),
        .value_dim = random.pick({2, 16}),
        .dtype = stored_types[random.between(0, 3)],
        .page_size = random.pick({1, 3, 16}),
        .max_bytes = random.chance(0.5) ? std::optional(random.between(0, 12000)) : std::nullopt};
  }

  static Rows rows_of(const Tokens& tokens) {
    Rows rows;
    for (int64_t token = 0; token < tokens.length(); ++token) {
      rows.push_back(tokens.k.narrowed(1, token, 1).values());
      for (const double value : tokens.v.narrowed(1, token, 1).values())
        rows.back().push_back(value);
    }
    return rows;
  }

  int64_t pages_in_use() const {
    std::set<int64_t> names;
    for (const auto& [id, sequence] : sequences_)
      names.insert(sequence.pages.begin(), sequence.pages.end());
    return std::ssize(names);
  }

  /// Small integers with 127 in each group, which every type holds exactly.
  Tokens exact_tokens(int64_t count) {
    Tokens tokens = make_tokens(
        cache_, count, [&] { return static_cast<double>(random_.between(-127, 127)); },
        floating_types[random_.between(0, 3)]);
    for (const Tensor& tensor : {tokens.k, tokens.v}) {
      for (int64_t column = 0; column < tensor.shape()[2]; column += 16) {
        tensor.narrowed(2, column, 1).assign(Values(options_.kv_heads * count, 127));
      }
    }
    return {tokens.k.scrambled(random_), tokens.v};
  }

  void append(int64_t id) {
    const int64_t count = random_.between(0, random_.pick({1, 20}));
    for (int64_t layer = 0; layer < options_.layers; ++layer) {
      if (random_.chance(0.05)) continue;  // Leaves the sequence mid-step.
      const Tokens tokens = exact_tokens(count);
      Sequence& sequence = sequences_[id];
      const Sequence before = sequence;
      for (const Values& row : rows_of(tokens)) {
        const auto index = sequence.layers[layer].size() / options_.page_size;
        if (index == sequence.pages.size()) sequence.pages.push_back(0);
        sequence.pages[index] = ++last_page_;  // A new name, which leaves the old to other owners.
        sequence.layers[layer].push_back(row);
      }
      if (pages_in_use() * page_bytes_ <= options_.max_bytes.value_or(INT64_MAX)) {
        cache_.append(id, tokens.k, tokens.v, layer);
      } else {
        EXPECT_THROW(cache_.append(id, tokens.k, tokens.v, layer), CacheFull);
        sequence = before;
      }
    }
  }

  void fork(int64_t id) {
    if (!sequences_[id].even()) {
      EXPECT_THROW(cache_.fork(id), std::invalid_argument);
    } else if (sequences_.size() < 5) {
      const int64_t child = cache_.fork(id);
      ASSERT_TRUE(forked_.insert(child).second);
      sequences_[child] = sequences_[id];
    }
  }

  void truncate(int64_t id) {
    Sequence& sequence = sequences_[id];
    EXPECT_THROW(cache_.truncate(id, sequence.shortest() + 1), std::invalid_argument);
    const int64_t length = random_.between(0, sequence.shortest());
    cache_.truncate(id, length);
    for (Rows& rows : sequence.layers) rows.resize(length);
    sequence.pages.resize(ceil_div(length, options_.page_size));
  }

  void save_and_load() {
    if (std::ranges::all_of(sequences_, [](const auto& entry) { return entry.second.even(); })) {
      cache_.save(folder_ / "cache");
      cache_ = KVCache::load(folder_ / "cache");
    } else {
      EXPECT_THROW(cache_.save(folder_ / "cache"), std::invalid_argument);
    }
  }

  void attend(int64_t id) {
    const int64_t layer = random_.between(0, options_.layers - 1);
    const Tokens tokens = read_all(cache_, id, layer);
    const Dims shape{1, 2 * options_.kv_heads, random_.pick({1, 20}), options_.head_dim};
    const Case call{.q = Tensor(DType::float32, shape, [&] { return random_.normal() / 64; }),
                    .k = batch_of_one(tokens.k),
                    .v = batch_of_one(tokens.v),
                    .causal = true};
    const Tensor out(DType::float32, concat(drop_last(shape, 1), {*options_.value_dim}));
    cache_.attend(std::array{id}, call.q, out, layer, call.options());
    EXPECT_TRUE(identical(out.values(), call.run().out)) << call;
  }

  Random& random_;
  KVCache cache_;
  const KVCacheOptions options_ = cache_.options();
  Folder folder_;
  std::map<int64_t, Sequence> sequences_;
  std::set<int64_t> forked_;
  int64_t page_bytes_ = 0;
  int64_t last_page_ = 0;
};

ON_EVERY_TARGET(CacheModel);

TEST_P(CacheModel, AgreesWithPlainArraysAndLeaksNoPage) {
  for (int seed = 0; seed < cases(24); ++seed) {
    Random random(seed + std::ssize(GetParam().name) * 1000);
    PlainCache model(random);
    for (int step = 0; step < (light() ? 30 : 80); ++step) {
      model.step();
      ASSERT_NO_FATAL_FAILURE(model.check()) << "seed " << seed << ", step " << step;
    }
    model.release_all();
  }
}

}  // namespace
}  // namespace regard::test
