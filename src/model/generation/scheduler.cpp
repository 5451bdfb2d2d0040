#include "model/generation/scheduler.h"

namespace regard::model {
namespace {

/// Up to about this many rows, a step's time goes mostly on reading the weights. Drafts get the
/// rows that requests leave free.
constexpr int64_t cheap_rows = 12;

/// The prompt tokens in a step for which other requests' next tokens wait.
constexpr int64_t shared_step_tokens = 256;

/// The last token is always read, for its logits.
Integers shareable(const Request& request) {
  return request.as_prompt(std::ssize(request.tokens()) - 1);
}

}  // namespace

Scheduler::Scheduler(const Checker& check, const Model& model, const EngineOptions& options,
                     const SoloOptions& solo)
    : check_(check),
      decoder_(check, model, options, solo),
      prefixes_(decoder_.cache()),
      budget_(options.cache_bytes.value_or(std::max(int64_t{1} << 30, model.info().weight_bytes))),
      max_running_(options.max_running),
      drafts_(options.drafts && solo.tolerance == 0) {  // What is skipped depends on the batch.
  check.in_range("cache_bytes", budget_, 0, INT64_MAX);
  check.in_range("max_running", max_running_, 1, 4096);
}

int64_t Scheduler::submit(Integers prompt, const RequestOptions& options, const Start& start) {
  const bool has_cache = decoder_.solo().cache != nullptr;
  Request request(check_, decoder_, next_id_, prompt, options, start);
  (has_cache ? running_ : waiting_).emplace(next_id_, std::move(request));
  return next_id_++;
}

void Scheduler::end(int64_t id, bool keeps_prefix) {
  if (const auto found = running_.find(id); found != running_.end()) {
    leave_cache(found->second, keeps_prefix);
    running_.erase(found);
    fits(0);  // If it ran alone, it may have left more than the budget behind.
  }
  waiting_.erase(id);
}

EngineStatus Scheduler::status() const {
  EngineStatus status = counts_;
  status.running = std::ssize(running_);
  status.waiting = std::ssize(waiting_);
  status.cache_bytes = decoder_.bytes_used();
  return status;
}

int64_t Scheduler::unread_prompt(int64_t id) const {
  const Requests& requests = running_.contains(id) ? running_ : waiting_;
  const auto found = requests.find(id);
  return found == requests.end() || found->second.has_made() ? 0 : found->second.unread();
}

int64_t Scheduler::sequences_of_requests() {
  return std::ssize(decoder_.cache().sequences()) + std::ssize(decoder_.sources().sequences()) -
         prefixes_.size();
}

bool Scheduler::shares_prefixes() const {
  const SoloOptions& solo = decoder_.solo();
  return solo.cache == nullptr && !solo.window && !decoder_.info().has_encoder;
}

bool Scheduler::should_follow(const Request& request, int64_t available) const {
  constexpr int64_t worth_a_step = 64;
  return shares_prefixes() && std::ranges::any_of(running_, [&](const auto& entry) {
           const Request& other = entry.second;
           return other.unread() >= worth_a_step &&
                  common_length(other.as_prompt(std::ssize(other.tokens())), shareable(request)) >=
                      std::max(available, other.read) + worth_a_step;
         });
}

Prefix Scheduler::longest_prefix(const Request& request) {
  if (!shares_prefixes()) return {};
  Prefix longest = prefixes_.find(shareable(request));
  for (const auto& [id, other] : running_) {
    const Prefix own =
        prefixes_.supplied(*other.sequence, other.as_prompt(other.read), shareable(request));
    if (own.length > longest.length) longest = own;
  }
  return longest;
}

int64_t Scheduler::bytes_to_read(const Request& request, int64_t count) {
  const KVCache& cache = decoder_.cache();
  const int64_t length = cache.length(*request.sequence);
  const int64_t first =
      request.shares_last_page ? length : round_up(length, cache.options().page_size);
  return decoder_.bytes_for(first, length + count) +
         (request.source_sequence ? 0 : decoder_.bytes_for(0, std::ssize(request.source())));
}

bool Scheduler::fits(int64_t bytes) {
  while (bytes > budget_ - decoder_.bytes_used()) {
    if (!prefixes_.drop_page()) return false;
  }
  return true;
}

bool Scheduler::start(Requests::iterator waiting, const Prefix& prefix) {
  KVCache& cache = decoder_.cache();
  Request& request = waiting->second;
  request.sequence = prefix.length > 0 ? cache.fork(prefix.sequence) : cache.new_sequence();
  cache.truncate(*request.sequence, prefix.length);
  request.read = prefix.length;
  if (!request.has_made()) request.cached_tokens = prefix.length;
  const auto running = running_.insert(waiting_.extract(waiting)).position;
  // All must be able to read their prompts and go on for a while, or it would soon be set aside.
  int64_t bytes = 0;
  for (auto& [id, each] : running_) {
    each.shares_last_page |=
        prefix.length > 0 && (id == request.id || each.sequence == prefix.sequence);
    bytes += bytes_to_read(each, each.unread() + cache.options().page_size / 2);
  }
  if (running_.size() == 1 || fits(bytes)) return true;
  set_aside(running);
  return false;
}

void Scheduler::admit() {
  int64_t places = max_running_ - std::ssize(running_);
  for (auto next = waiting_.begin(); next != waiting_.end() && places > 0; --places) {
    const auto own = next++;
    const Prefix prefix = longest_prefix(own->second);
    if (!should_follow(own->second, prefix.length) && !start(own, prefix)) return;
  }
}

void Scheduler::set_aside(Requests::iterator running) {
  leave_cache(running->second, true);
  waiting_.insert(running_.extract(running));
}

void Scheduler::leave_cache(Request& request, bool keeps_prefix) {
  if (request.source_sequence) decoder_.sources().release(*request.source_sequence);
  request.source_sequence.reset();
  if (decoder_.solo().cache != nullptr) return;
  if (keeps_prefix && shares_prefixes()) {
    prefixes_.keep(*request.sequence, request.as_prompt(request.read));
  } else {
    decoder_.cache().release(*request.sequence);
  }
  request.sequence.reset();
  request.read = 0;
}

/// Short prompts go first, but the oldest always gets a quarter of the step.
void Scheduler::plan_prompts(std::vector<Request*> readers, std::vector<Turn>& turns) {
  int64_t left =
      std::min(decoder_.tokens_at_once(), turns.empty() ? INT64_MAX : shared_step_tokens);
  int64_t reserved = left / 4;
  const Request* oldest = readers.front();
  const auto work = [](const Request* request) {
    return request->unread() + (request->source_sequence ? 0 : std::ssize(request->source()));
  };
  std::ranges::sort(readers, {},
                    [&](const Request* request) { return std::pair(work(request), request->id); });
  for (Request* request : readers) {
    const int64_t most =
        request == oldest ? std::max(left, std::exchange(reserved, 0)) : left - reserved;
    if (most <= 0) continue;
    const int64_t unread = request->unread();
    const int64_t even_part = ceil_div(unread, ceil_div(unread, most));
    turns.push_back({request, std::min(even_part, decoder_.make_room(*request->sequence))});
    left -= work(request) - unread + turns.back().count;  // A source is read whole.
  }
}

std::vector<Scheduler::Turn> Scheduler::plan() {
  std::vector<Turn> turns;
  std::vector<Request*> readers;
  for (auto& [id, request] : running_) {
    request.generates() ? turns.push_back({&request, 1}) : readers.push_back(&request);
  }
  for (Turn& turn : turns) {
    const int64_t rows = drafts_ && readers.empty() ? cheap_rows / std::ssize(turns) : 1;
    const int64_t room = decoder_.make_room(*turn.request->sequence);
    const Integers draft = turn.request->draft(std::min(rows, room) - 1);
    turn.draft.assign(draft.begin(), draft.end());
  }
  if (!readers.empty()) plan_prompts(std::move(readers), turns);
  return turns;
}

std::vector<Scheduler::Turn> Scheduler::plan_within_budget() {
  while (true) {
    std::vector<Turn> turns = plan();
    int64_t bytes = 0;
    for (const Turn& turn : turns)
      bytes += bytes_to_read(*turn.request, turn.count + std::ssize(turn.draft));
    if (fits(bytes) || running_.size() == 1) return turns;
    set_aside(std::prev(running_.end()));
    ++counts_.set_aside;
  }
}

void Scheduler::conclude(const Turn& turn, const layers::Matrix& logits,
                         std::vector<EngineEvent>& events) {
  Request& request = *turn.request;
  KVCache& cache = decoder_.cache();
  request.read += turn.count;
  request.shares_last_page = false;
  if (logits.rows == 0) return;
  // Window layers will soon free the pages that a request with the same start would need.
  if (!request.has_made() && shares_prefixes() && !cache.options().windows.empty()) {
    prefixes_.keep(cache.fork(*request.sequence), request.tokens());
    request.shares_last_page = true;
  }
  const int64_t accepted = request.advance(logits, turn.draft, scratch_, events);
  counts_.drafted += std::ssize(turn.draft);
  counts_.drafts_accepted += accepted;
  if (const int64_t rejected = std::ssize(turn.draft) - accepted; rejected > 0)
    cache.truncate(*request.sequence, cache.length(*request.sequence) - rejected);
  if (events.back().finish) end(request.id, !events.back().error);
}

std::vector<EngineEvent> Scheduler::step() {
  std::vector<EngineEvent> events;
  admit();
  if (running_.empty()) return events;
  const std::vector<Turn> turns = plan_within_budget();
  Feed feed;
  for (const auto& [request, count, draft] : turns) {
    if (!request->source().empty() && !request->source_sequence)
      request->source_sequence = decoder_.read_source(request->source());
    const Integers own = request->tokens().subspan(request->read, count);
    std::vector<int64_t> ids(own.begin(), own.end());
    ids.insert(ids.end(), draft.begin(), draft.end());
    feed.add(*request->sequence, request->source_sequence.value_or(0), ids,
             count == request->unread() ? 1 + std::ssize(draft) : 0,
             request->in_int8(count, decoder_.cache().length(*request->sequence)));
  }
  events.reserve(feed.wanted.back());
  const layers::Matrix logits = decoder_.read(feed);
  for (std::size_t index = 0; index < turns.size(); ++index) {
    const int64_t first = feed.wanted[index];
    conclude(turns[index], logits.part(first, feed.wanted[index + 1] - first), events);
  }
  return events;
}

}  // namespace regard::model
