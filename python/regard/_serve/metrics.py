"""What /metrics says."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import Scope

from regard import _core
from regard._model.reply import Reply

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 250)
# Each name's kind, its field of the engine's status, and its meaning.
_OF_ENGINE = {
    "requests_running": (GaugeMetricFamily, "running", "Choices that the engine runs."),
    "requests_waiting": (GaugeMetricFamily, "waiting", "Choices that wait for memory or a place."),
    "cache_bytes": (GaugeMetricFamily, "cache_bytes", "Of running choices and cached prefixes."),
    "cache_sequences": (GaugeMetricFamily, "sequences", "In the cache, apart from its prefixes."),
    "requests_set_aside": (CounterMetricFamily, "set_aside", "Times that a choice gave way."),
    "draft_tokens": (CounterMetricFamily, "drafted", "Tokens guessed."),
    "draft_tokens_accepted": (CounterMetricFamily, "drafts_accepted", "Tokens guessed rightly."),
}


class Metrics(Collector):
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"regard_{name}", meaning, labels or ["model"], registry=registry)

        self._responses = counter("responses", "499 if the client left first.", "route", "status")
        self.prompt = counter("prompt_tokens", "Of each choice, and of texts to embed or rank.")
        self.cached = counter("cached_tokens", "Prompt tokens that were not read again.")
        self.generated = counter("generated_tokens", "Tokens made.")
        self.batches = counter("batches", "Runs of the model on texts to embed or rank.")
        self.first_token = Histogram(
            "regard_first_token_seconds",
            "From a choice's arrival at the engine.",
            ["model"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.engines: dict[str, dict[str, int]] = {}
        registry.register(self)

    def count_response(self, scope: Scope, status: int) -> None:
        self._responses.labels(getattr(scope.get("route"), "path", "other"), status).inc()

    def collect(self) -> Iterator[Metric]:
        for name, (kind, key, meaning) in _OF_ENGINE.items():
            family = kind(f"regard_{name}", meaning, labels=["model"])
            for model, values in list(self.engines.items()):
                family.add_metric([model], values[key])
            yield family


class ModelMetrics:
    def __init__(self, metrics: Metrics, model: str) -> None:
        self._engines, self._model = metrics.engines, model
        self._cached = metrics.cached.labels(model)
        self._first_token = metrics.first_token.labels(model)
        self.prompt = metrics.prompt.labels(model)
        self.generated = metrics.generated.labels(model)
        self.batches = metrics.batches.labels(model)

    def count_prompt(self, reply: Reply, seconds: float) -> None:
        self.prompt.inc(reply.prompt_tokens)
        self._cached.inc(reply.cached_tokens)
        self._first_token.observe(seconds)

    def observe(self, scheduler: _core.Scheduler) -> None:
        """On the scheduler's thread."""
        status = scheduler.status()
        self._engines[self._model] = {
            key: scheduler.sequences_of_requests() if key == "sequences" else getattr(status, key)
            for _, key, _ in _OF_ENGINE.values()
        }
