// The one loop of generation: which requests run, what each reads in a step, and who gives way when
// memory is short. None of that can change a token, since a row's bits do not depend on its batch.
#pragma once

#include "model/generation/prefix_cache.h"
#include "model/generation/request.h"

namespace regard::model {

/// `Engine` describes its functions. With a cache or a window in `solo` it takes one request.
class Scheduler {
 public:
  Scheduler(const Checker& check, const Model& model, const EngineOptions& options,
            const SoloOptions& solo = {});

  int64_t submit(Integers prompt, const RequestOptions& options, const Start& start = {});
  std::vector<EngineEvent> step();
  bool busy() const { return !running_.empty() || !waiting_.empty(); }
  void end(int64_t id, bool keeps_prefix);
  void forget_prefixes() { prefixes_.clear(); }
  EngineStatus status() const;

  /// 0 for a request that has ended.
  int64_t unread_prompt(int64_t id) const;
  /// Counted in the caches themselves, so that a leak would show.
  int64_t sequences_of_requests();

 private:
  /// By id, and so by arrival.
  using Requests = std::map<int64_t, Request>;

  /// A request's part in a step: its next `count` tokens, and then a draft.
  struct Turn {
    Request* request;
    int64_t count;
    std::vector<int64_t> draft{};
  };

  bool shares_prefixes() const;
  /// Whether a running request is about to read a page or more that this one could then share.
  bool should_follow(const Request& request, int64_t available) const;
  Prefix longest_prefix(const Request& request);
  /// At most what its next `count` tokens would add to the cache.
  int64_t bytes_to_read(const Request& request, int64_t count);
  /// Drops prefixes until so many more bytes fit in the budget, and returns whether they do.
  bool fits(int64_t bytes);
  /// Lets it run, unless the memory is short.
  bool start(Requests::iterator waiting, const Prefix& prefix);
  void admit();
  /// It will read its tokens again, as far as its pages have gone by then.
  void set_aside(Requests::iterator running);
  void leave_cache(Request& request, bool keeps_prefix);

  std::vector<Turn> plan();
  void plan_prompts(std::vector<Request*> readers, std::vector<Turn>& turns);
  /// A plan that fits, if need be by setting the youngest requests aside.
  std::vector<Turn> plan_within_budget();
  void conclude(const Turn& turn, const layers::Matrix& logits, std::vector<EngineEvent>& events);

  Checker check_;
  Decoder decoder_;
  PrefixCache prefixes_;
  int64_t budget_;
  int64_t max_running_;
  bool drafts_;
  Requests running_;
  Requests waiting_;
  int64_t next_id_ = 0;
  EngineStatus counts_;
  SamplingScratch scratch_;
};

}  // namespace regard::model
