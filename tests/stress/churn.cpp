// Works one cache at random for some seconds, checks what it holds, and fails if memory grows.
#include <regard/regard.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>

namespace {

using std::int64_t;

double resident_megabytes() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize() / 1e6;
}

/// Keys are 0, so attention gives the mean of a sequence's values.
class Churn {
 public:
  void step() {
    if (held_.empty()) held_[cache_.new_sequence()];
    const auto chosen = std::next(held_.begin(), below(std::ssize(held_)));
    auto& [id, values] = *chosen;
    const int64_t action = below(100);
    if (action < 45) {
      append(id, values);
    } else if (action < 70) {
      check(id, values);
    } else if (action < 76) {
      values.resize(below(std::ssize(values) + 1));
      cache_.truncate(id, std::ssize(values));
    } else if (action < 82) {
      evict(id, values);
    } else if (action < 92 && held_.size() < 24) {
      held_[cache_.fork(id)] = values;
    } else if (below(2000) > 0) {
      cache_.release(id);
      held_.erase(chosen);
    } else {
      const auto path =
          std::filesystem::temp_directory_path() / ("churn-" + std::to_string(getpid()));
      cache_.save(path);
      cache_ = regard::KVCache::load(path);
      std::filesystem::remove(path);
    }
  }

 private:
  static constexpr int64_t width = 32;
  static constexpr int64_t most_appended = 300;

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  void append(int64_t id, std::vector<float>& values) {
    std::vector<float> more(below(most_appended));
    for (float& value : more) value = static_cast<float>(below(100));
    const regard::Dims shape{2, std::ssize(more), width};
    try {
      cache_.append(id, {&zero_, shape, {0, 0, 0}}, {more.data(), shape, {0, 1, 0}});
      values.insert(values.end(), more.begin(), more.end());
    } catch (const regard::CacheFull&) {
      check(id, values);
    }
  }

  void evict(int64_t id, std::vector<float>& values) {
    try {
      const int64_t gone = cache_.evict(id, {.recent = below(500), .rotary = regard::Rotary{}});
      if (gone > 0) values.erase(values.begin() + 4, values.begin() + 4 + gone);
    } catch (const regard::CacheFull&) {
      check(id, values);
    }
  }

  void check(int64_t id, const std::vector<float>& values) const {
    float out[2 * width];
    cache_.attend({&id, 1}, {&zero_, {1, 2, 1, width}, {0, 0, 0, 0}}, {out, {1, 2, 1, width}});
    const double sum = std::accumulate(values.begin(), values.end(), 0.0);
    const double mean = values.empty() ? 0 : sum / static_cast<double>(values.size());
    if (cache_.length(id) != std::ssize(values) || !(std::abs(out[2 * width - 1] - mean) < 1e-3)) {
      throw std::runtime_error("sequence " + std::to_string(id) + " has the wrong contents");
    }
  }

  const float zero_ = 0;
  std::mt19937_64 random_{1};
  regard::KVCache cache_{{.layers = 1, .kv_heads = 2, .head_dim = width, .max_bytes = 4 << 20}};
  std::map<int64_t, std::vector<float>> held_;
};

}  // namespace

int main(int count, char** arguments) try {
  using Clock = std::chrono::steady_clock;
  const double seconds = count > 1 ? std::stod(arguments[1]) : 2;
  Churn churn;
  double early = 0;
  double late = 0;
  long long steps = 0;
  for (double passed = 0; passed < seconds; steps += 100) {
    const Clock::time_point start = Clock::now();
    for (int step = 0; step < 100; ++step) churn.step();
    // Time during which the process was suspended does not count.
    passed += std::min(std::chrono::duration<double>(Clock::now() - start).count(), 1.0);
    double& peak = passed < seconds / 4 || steps == 0 ? early : late;
    peak = std::max(peak, resident_megabytes());
  }
  std::printf("%lld steps. At most %.1f MB in the first quarter, and %.1f MB after it\n", steps,
              early, late);
  return late > early + 8 ? 1 : 0;  // A load holds two caches for a moment.
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
