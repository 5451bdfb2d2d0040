"""Reading a prompt and generating, beside llama.cpp, with the accuracy and memory of each."""

import collections
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

import regard
from regard import _arrays, _core
from regard._bench.quantised import apart, decoders
from regard._bench.quantised.decoders import Decoder
from regard._bench.quantised.files import SMOLLM2, folder_of, gguf_of
from regard._bench.quantised.rows import Contest, Row, attempt
from regard._model.demo import demo_text

LENGTHS = (512, 4096)
PEER = "llama.cpp"
_FORK = "ik_llama.cpp"
_Timer = Callable[[], tuple[float, float]]
_COUNTERPARTS = {"Q8_0": "int8", "Q4_0": "int4"}


def real_texts(model: regard.Model) -> NDArray[np.int64]:
    """512 tokens each of a story, and of three chapters of Python's language reference."""
    texts = [demo_text(), *(topics[name] for name in ("execmodel", "objects", "comparisons"))]
    return np.array([model.encode(text)[:512] for text in texts])


def _log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    shifted: NDArray[Any] = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, np.float64, keepdims=True))
    return shifted


def accuracy(exact: NDArray[Any], logits: NDArray[Any], ids: NDArray[np.int64]) -> dict[str, float]:
    """The mean KL divergence from the exact logits, and the perplexity."""
    divergences, losses = [], []
    for pair in zip(exact, logits, ids, strict=True):
        true, own = map(_log_softmax, pair[:2])
        divergences.append((np.exp(true) * (true - own)).sum(-1).mean())
        losses.append(-own[np.arange(len(own) - 1), pair[2][1:]].mean())
    return {
        "KL divergence": float(np.mean(divergences)),
        "perplexity": float(np.exp(np.mean(losses))),
    }


def _bandwidth(size: int) -> float:
    buffer = np.ones(size // 4, np.float32)
    described = _arrays.describe("bench", "buffer", buffer)
    rates = []
    for _ in range(5):
        start = time.perf_counter()
        rates.append(
            _core.read_through(described, _arrays.executor()) / (time.perf_counter() - start)
        )
    return max(rates)


def _timer(decode: Decoder, ids: list[int]) -> _Timer:
    decoders.warm_up(decode, ids)
    return functools.partial(decoders.time_once, decode, ids)


def _peer_timers(file: Path, ids: list[int]) -> Iterator[tuple[str, _Timer | str]]:
    """Each peer has two settings."""
    for flash in (True, False):
        make = functools.partial(decoders.llama_decoder, file, len(ids), flash_attn=flash)
        decode = attempt(make)
        yield PEER, decode if isinstance(decode, str) else _timer(decode, ids)
        if importlib.util.find_spec("ik_llama_cpp"):
            yield _FORK, functools.partial(apart.run_apart, apart.fork_times, file, flash, ids)


def _speeds(
    contest: Contest, models: dict[str, regard.Model], file: Path | str, length: int, seconds: float
) -> Iterator[Row]:
    ids = regard.Model.load(SMOLLM2).encode(topics["specialnames"])[:length]
    own = {name: _timer(decoders.own_decoder(model), ids) for name, model in models.items()}
    peers = [(PEER, file)] if isinstance(file, str) else list(_peer_timers(file, ids))
    times: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
    failures = {}
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        for name, timer in peers:
            outcome = timer if isinstance(timer, str) else attempt(timer)
            if isinstance(outcome, str):
                failures[name] = outcome
            else:
                times[name].append(outcome)
            if name == PEER:  # So Regard has as many runs as a peer with its two settings.
                for weights, each in own.items():
                    times[weights].append(each())
    for weights, model in models.items():
        for phase, measure, tokens in ((0, "prompt of", length), (1, "generation after", 1)):
            best = {name: min(x[phase] for x in runs) for name, runs in times.items()}
            details = {}
            if phase == 1:
                info = model.info
                size = info.weight_bytes + 4 * info.layers * info.kv_heads * info.head_dim * length
                details["of bandwidth"] = size / best[weights] / _bandwidth(size)
            yield Row(
                contest.group,
                weights,
                f"{measure} {length}",
                "tokens/s",
                tokens / best[weights],
                {
                    name: tokens / best[name] if name in best else failures[name]
                    for name, _ in peers
                },
                statistics.median(x[phase] for x in times[weights]) / best[weights] - 1,
                details,
            )


def _accuracies(
    contest: Contest, models: dict[str, regard.Model], file: Path | str
) -> Iterator[Row]:
    plain = regard.Model.load(SMOLLM2)
    ids = real_texts(plain)
    exact = plain.logits(ids)
    peer = (
        file
        if isinstance(file, str)
        else attempt(lambda: accuracy(exact, decoders.llama_logits(file, ids), ids))
    )
    for name, model in models.items():
        for measure, own in accuracy(exact, model.logits(ids), ids).items():
            theirs = peer if isinstance(peer, str) else peer[measure]
            yield Row(contest.group, name, measure, "", own, {PEER: theirs})


def measure_decoder(contest: Contest, seconds: float) -> Iterator[Row]:
    file = attempt(lambda: gguf_of(contest.group, contest.weights))
    sources: dict[str, tuple[Path, str | None]] = {}
    if own := _COUNTERPARTS.get(contest.weights):
        sources[own] = (folder_of(contest.group), own)
    if not isinstance(file, str):
        sources[contest.weights] = (file, None)
    if not sources:
        raise ValueError(f"{contest.name} needs llama.cpp to make its file, which {file}")
    models = {name: regard.Model.load(path, quantize=how) for name, (path, how) in sources.items()}
    for length in LENGTHS:
        yield from _speeds(contest, models, file, length, seconds)
    if contest.group == "smollm2":  # The other's weights are random.
        yield from _accuracies(contest, models, file)
    least = (
        file
        if isinstance(file, str)
        else attempt(
            lambda: min(
                apart.run_apart(apart.llama_peak, file, x, LENGTHS[0]) for x in (True, False)
            )
        )
    )
    for name, source in sources.items():
        peak = apart.run_apart(apart.own_peak, *source, LENGTHS[0])
        yield Row(contest.group, name, "peak memory", "MB", peak, {PEER: least})
