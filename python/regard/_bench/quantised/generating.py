"""Reading a prompt and generating, beside llama.cpp, with what each costs in accuracy and memory."""

import functools
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

import regard
from regard import _arrays, _core
from regard._bench.quantised import decoders
from regard._bench.quantised.decoders import GENERATED, Decoder
from regard._bench.quantised.files import SMOLLM2, folder_of, gguf_of
from regard._bench.quantised.rows import Contest, Row, attempt
from regard._model.demo import demo_text

LENGTHS = (512, 4096)
PEER = "llama.cpp"
_COUNTERPARTS = {"Q8_0": "int8", "Q4_0": "int4"}
_FEWEST_TURNS = 2


def real_texts(model: regard.Model) -> NDArray[np.int64]:
    """512 tokens each of a story, and of three chapters of Python's language reference."""
    texts = [demo_text(), *(topics[name] for name in ("execmodel", "objects", "comparisons"))]
    return np.array([model.encode(text)[:512] for text in texts])


def accuracy(exact: NDArray[Any], logits: NDArray[Any], ids: NDArray[np.int64]) -> dict[str, float]:
    """The mean KL divergence from the exact logits, and the perplexity."""
    divergences, losses = [], []
    for pair in zip(exact, logits, ids, strict=True):
        true, own = (x - np.logaddexp.reduce(x, -1, np.float64, keepdims=True) for x in pair[:2])
        divergences.append((np.exp(true) * (true - own)).sum(-1).mean())
        losses.append(-own[np.arange(len(own) - 1), pair[2][1:]].mean())
    return {
        "KL divergence": float(np.mean(divergences)),
        "perplexity": float(np.exp(np.mean(losses))),
    }


def _time_once(decode: Decoder, ids: Sequence[int]) -> tuple[float, float]:
    """To the first token, and for each later one."""
    time.sleep(0.05)  # Until the last contestant's threads are idle.
    start = time.perf_counter()
    tokens = decode(ids)
    next(tokens)
    first = time.perf_counter()
    for _ in itertools.islice(tokens, GENERATED):
        pass
    return first - start, (time.perf_counter() - first) / GENERATED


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


def _speeds(
    contest: Contest, models: dict[str, regard.Model], file: Path | str, length: int, seconds: float
) -> Iterator[Row]:
    ids = regard.Model.load(SMOLLM2).encode(topics["specialnames"])[:length]
    peers = {
        f"flash_attn={flash}": file
        if isinstance(file, str)
        else attempt(functools.partial(decoders.llama_decoder, file, length, flash_attn=flash))
        for flash in (True, False)
    }
    ready = {name: decoders.own_decoder(model) for name, model in models.items()}
    ready |= {name: peer for name, peer in peers.items() if not isinstance(peer, str)}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in ready}
    deadline = time.perf_counter() + seconds
    for turn in itertools.count():
        if turn >= _FEWEST_TURNS and time.perf_counter() > deadline:
            break
        for name, decode in ready.items():
            times[name].append(_time_once(decode, ids))
    for name, model in models.items():
        for phase, measure, tokens in ((0, "prompt of", length), (1, "generation after", 1)):
            own = [each[phase] for each in times[name]]
            rates = [tokens / each[phase] for peer in peers for each in times.get(peer, [])]
            peer = max(rates) if rates else str(peers["flash_attn=True"])
            details = {}
            if phase == 1:
                info = model.info
                size = info.weight_bytes + 4 * info.layers * info.kv_heads * info.head_dim * length
                details["of bandwidth"] = size / min(own) / _bandwidth(size)
            spread = statistics.median(own) / min(own) - 1
            yield Row(
                contest.group,
                name,
                f"{measure} {length}",
                "tokens/s",
                tokens / min(own),
                {PEER: peer},
                spread,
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


def _peak(*arguments: object) -> float:
    command = [sys.executable, "-m", decoders.__name__, *map(str, arguments), str(LENGTHS[0])]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def measure_decoder(contest: Contest, seconds: float) -> Iterator[Row]:
    file = attempt(lambda: gguf_of(contest.group, contest.weights))
    sources: dict[str, tuple[Path, str]] = {}
    if own := _COUNTERPARTS.get(contest.weights):
        sources[own] = (folder_of(contest.group), own)
    if not isinstance(file, str):
        sources[contest.weights] = (file, "")
    if not sources:
        raise ValueError(f"{contest.name} needs llama.cpp to make its file, which {file}")
    models = {
        name: regard.Model.load(path, quantize=how or None) for name, (path, how) in sources.items()
    }
    for length in LENGTHS:
        yield from _speeds(contest, models, file, length, seconds)
    if contest.group == "smollm2":  # The other's weights are random.
        yield from _accuracies(contest, models, file)
    least = (
        file
        if isinstance(file, str)
        else attempt(lambda: min(_peak(PEER, file, x) for x in ("mmap", "read")))
    )
    for name, source in sources.items():
        yield Row(contest.group, name, "peak memory", "MB", _peak("regard", *source), {PEER: least})
