#include "study.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numbers>
#include <numeric>
#include <thread>

namespace experiments {

double normal(Random& random) {
  const auto uniform = [&] { return static_cast<double>((random() >> 11) + 1) * 0x1p-53; };
  const double radius = std::sqrt(-2 * std::log(uniform()));
  return radius * std::cos(2 * std::numbers::pi * uniform());
}

double milliseconds(const std::function<void()>& run) {
  double best = HUGE_VAL;
  for (int turn = 0; turn < 3; ++turn) {
    const auto start = std::chrono::steady_clock::now();
    run();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    best = std::min(best, time.count());
  }
  return best;
}

Study::Study(std::string name, int count, char** arguments)
    : name_(std::move(name)),
      folder_(count > 1 ? arguments[1] : "."),
      quick_(count > 2 && std::string_view(arguments[2]) == "--quick") {
  std::filesystem::create_directories(folder_);
}

void Study::for_each_seed(const std::function<void(int)>& job) {
  for (int seed = 1; seed <= seeds(); ++seed) jobs_.emplace_back([=] { job(seed); });
}

void Study::run_jobs() {
  const int threads = regard::cpu_info().threads;
  regard::set_num_threads(1);
  {
    std::atomic<std::size_t> next = 0;
    std::vector<std::jthread> workers(threads);
    for (std::jthread& worker : workers) {
      worker = std::jthread([&] {
        for (std::size_t job = next++; job < jobs_.size(); job = next++) jobs_[job]();
      });
    }
  }
  regard::set_num_threads(threads);
  jobs_.clear();
}

void Study::record(const Point& point, int seed, double value) {
  const std::scoped_lock lock(mutex_);
  all_hold_ &= std::isfinite(value);
  entries_.push_back({point, seed, value});
}

void Study::finish() {
  const auto place = [](const Entry& entry) {
    return std::tie(entry.point.measure, entry.point.series, entry.point.x);
  };
  std::ranges::sort(entries_, {},
                    [&](const Entry& entry) { return std::pair(place(entry), entry.seed); });
  std::ofstream file(folder_ / (name_ + ".csv"));
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file << "measure,x_name,series,x,seed,value\n";
  for (const auto& [point, seed, value] : entries_) {
    file << point.measure << ',' << point.x_name << ',' << point.series << ',' << point.x << ','
         << seed << ',' << value << '\n';
  }
  file.close();
  for (auto first = entries_.begin(), end = first; first != entries_.end(); first = end) {
    const Point& point = first->point;
    if (first == entries_.begin() || first[-1].point.measure != point.measure) {
      std::printf("\n%-28s %12s %10s   range over seeds\n", point.measure.c_str(),
                  point.x_name.c_str(), "mean");
    }
    double sum = 0;
    for (; end != entries_.end() && place(*end) == place(*first); ++end) sum += end->value;
    const auto [least, most] = std::ranges::minmax_element(first, end, {}, &Entry::value);
    std::printf("  %-26s %12g %10.3g   %.3g to %.3g\n", point.series.c_str(), point.x,
                sum / static_cast<double>(end - first), least->value, most->value);
  }
}

std::vector<double> Study::values(std::string_view measure, std::string_view series,
                                  double x) const {
  std::vector<double> found;
  for (const auto& [point, seed, value] : entries_) {
    if (point.measure == measure && point.series == series && point.x == x) found.push_back(value);
  }
  if (found.empty()) throw std::logic_error("no such point of " + std::string(measure));
  return found;
}

double Study::mean(std::string_view measure, std::string_view series, double x) const {
  const std::vector<double> found = values(measure, series, x);
  return std::accumulate(found.begin(), found.end(), 0.0) / static_cast<double>(found.size());
}

std::pair<double, double> Study::range(std::string_view measure, std::string_view series,
                                       double x) const {
  const auto [least, most] = std::ranges::minmax(values(measure, series, x));
  return {least, most};
}

void Study::claim(const char* text, bool holds, const char* kind) {
  std::printf("%-7s %-6s %s\n", kind, holds ? "holds:" : "FAILS:", text);
  all_hold_ &= holds;
}

}  // namespace experiments

int main(int count, char** arguments) try {
  experiments::Study study(experiments::study_name, count, arguments);
  experiments::run(study);
  study.run_jobs();
  study.finish();
  std::printf("\n");
  experiments::check(study);
  return study.all_hold() ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
