#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>

#include <bit>

#include "bindings.h"
#include "model/generation/scheduler.h"

namespace regard::python {
namespace {

/// It gets the last token made, and the address and the bytes of the mask to fill.
using Constraint = std::function<void(std::optional<std::int64_t>, std::uintptr_t, std::size_t)>;

void bind_request_options(nb::module_& module) {
  nb::class_<RequestOptions>(module, "RequestOptions")
      .def(nb::init<>())
      .def_rw("max_tokens", &RequestOptions::max_tokens)
      .def_rw("temperature", &RequestOptions::temperature)
      .def_rw("top_k", &RequestOptions::top_k)
      .def_rw("top_p", &RequestOptions::top_p)
      .def_rw("min_p", &RequestOptions::min_p)
      .def_rw("seed", &RequestOptions::seed)
      .def("stop_at", [](RequestOptions& options,
                         const std::vector<std::int64_t>& tokens) { options.stop_tokens = tokens; })
      .def_rw("logit_bias", &RequestOptions::logit_bias)
      .def_rw("repetition_penalty", &RequestOptions::repetition_penalty)
      .def_rw("presence_penalty", &RequestOptions::presence_penalty)
      .def_rw("frequency_penalty", &RequestOptions::frequency_penalty)
      .def_rw("logprobs", &RequestOptions::logprobs)
      .def("constrain", [](RequestOptions& options, const Constraint& constraint) {
        options.constraint = [constraint](std::span<const std::int64_t> made,
                                          std::span<std::uint32_t> allowed) {
          constraint(made.empty() ? std::nullopt : std::optional(made.back()),
                     std::bit_cast<std::uintptr_t>(allowed.data()), allowed.size_bytes());
        };
      });
}

void bind_events(nb::module_& module) {
  nb::class_<EngineEvent>(module, "EngineEvent")
      .def_ro("request", &EngineEvent::request)
      .def_ro("token", &EngineEvent::token)
      .def_ro("cached_tokens", &EngineEvent::cached_tokens)
      .def_prop_ro("logprobs",
                   [](const EngineEvent& event) {
                     nb::list pairs;
                     for (const auto& [token, logprob] : event.logprobs)
                       pairs.append(nb::make_tuple(token, logprob));
                     return pairs;
                   })
      .def("finish_reason", [](const EngineEvent& event) -> std::optional<std::string> {
        if (event.error) std::rethrow_exception(event.error);
        if (!event.finish) return std::nullopt;
        return event.finish == FinishReason::stop ? "stop" : "length";
      });
  nb::class_<EngineStatus>(module, "EngineStatus")
      .def_ro("running", &EngineStatus::running)
      .def_ro("waiting", &EngineStatus::waiting)
      .def_ro("cache_bytes", &EngineStatus::cache_bytes)
      .def_ro("set_aside", &EngineStatus::set_aside)
      .def_ro("drafted", &EngineStatus::drafted)
      .def_ro("drafts_accepted", &EngineStatus::drafts_accepted);
}

}  // namespace

void bind_engine(nb::module_& module) {
  using model::Scheduler;
  using std::int64_t;
  bind_request_options(module);
  bind_events(module);
  nb::class_<Scheduler>(module, "Scheduler")
      .def(
          "__init__",
          [](Scheduler* scheduler, const Model& model, KVCache* cache, SkipReport* report,
             std::optional<int64_t> window, double tolerance, std::optional<int64_t> cache_bytes,
             std::optional<int> cache_dtype, int64_t max_running, bool drafts, bool invariant) {
            new (scheduler) Scheduler(
                Checker("generate"), model,
                {.cache_bytes = cache_bytes,
                 .cache_dtype = cache_dtype ? std::optional(DType(*cache_dtype)) : std::nullopt,
                 .max_running = max_running,
                 .drafts = drafts,
                 .invariant = invariant},
                {cache, window, tolerance, report});
          },
          nb::arg("model"), nb::arg("cache") = nb::none(), nb::arg("report") = nb::none(),
          nb::arg("window") = nb::none(), nb::arg("tolerance") = 0.0,
          nb::arg("cache_bytes") = nb::none(), nb::arg("cache_dtype") = nb::none(),
          nb::arg("max_running") = EngineOptions().max_running, nb::arg("drafts") = true,
          nb::arg("invariant") = true, nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("submit",
           [](Scheduler& scheduler, const Views& arrays, const RequestOptions& options,
              int64_t skipped) {
             const std::span<const int64_t> prompt = to_integers(arrays.at("prompt"));
             return scheduler.submit(prompt.subspan(skipped), options, {0, prompt.first(skipped)});
           })
      .def("step",
           [](Scheduler& scheduler) { return interruptibly([&] { return scheduler.step(); }); })
      .def("busy", &Scheduler::busy)
      .def("end", &Scheduler::end, nb::arg("request"), nb::arg("keeps_prefix"))
      .def("unread_prompt", &Scheduler::unread_prompt)
      .def("sequences_of_requests", &Scheduler::sequences_of_requests)
      .def("status", &Scheduler::status);
}

}  // namespace regard::python
