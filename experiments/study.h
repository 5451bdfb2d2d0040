// What every experiment shares: seeds, threads, and a table of results.
#pragma once

#include <regard/regard.h>

#include <chrono>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace experiments {

using std::int64_t;
using Random = std::mt19937_64;

/// The same numbers with any standard library.
inline int64_t below(Random& random, int64_t limit) {
  return static_cast<int64_t>(random() % limit);
}
double normal(Random& random);

/// The best of a few runs.
double milliseconds(const std::function<void()>& run);

/// Its arguments are the folder for its CSV file, and `--quick` for one seed and only the points
/// that the claims need.
class Study {
 public:
  Study(std::string name, int count, char** arguments);

  bool quick() const { return quick_; }
  int seeds() const { return quick_ ? 1 : 5; }

  /// Queues `job(seed)` for each seed.
  void for_each_seed(const std::function<void(int seed)>& job);
  /// Runs the queued jobs, each on a thread of its own.
  void run_jobs();

  /// One point of a plot: `series` at `x`, in the panel `measure`, which has `x_name` below it.
  struct Point {
    std::string measure;
    std::string x_name;
    std::string series;
    double x;
  };
  void record(const Point& point, int seed, double value);

  /// Prints each point's mean and range over the seeds, and writes them all.
  void finish();

  /// Over the seeds. Throws if the point was not measured.
  double mean(std::string_view measure, std::string_view series, double x) const;
  /// The least and the most over the seeds.
  std::pair<double, double> range(std::string_view measure, std::string_view series,
                                  double x) const;
  /// Prints a sentence of docs/experiments.md. The program fails unless it holds.
  void claim(const char* text, bool holds, const char* kind = "Claim");
  /// The same for a result that would refute a claim if it came out otherwise.
  void control(const char* text, bool holds) { claim(text, holds, "Control"); }
  /// The same for one about time, which a quick run leaves out, since tests share their machine.
  void claim_of_time(const char* text, bool holds) {
    if (!quick_) claim(text, holds);
  }
  bool all_hold() const { return all_hold_; }

 private:
  struct Entry {
    Point point;
    int seed;
    double value;
  };

  std::vector<double> values(std::string_view measure, std::string_view series, double x) const;

  std::string name_;
  std::filesystem::path folder_;
  bool quick_;
  bool all_hold_ = true;
  std::vector<std::function<void()>> jobs_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
};

/// Each experiment defines these three.
extern const char* const study_name;
void run(Study& study);
void check(Study& study);

}  // namespace experiments
