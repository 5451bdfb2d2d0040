"""A real model on a long text: the tolerance, the int8 cache, and an endless stream.

The text is the Python language reference, as the standard library carries it.
"""

import functools
import math
import time
from pydoc_data.topics import topics

import numpy as np

import regard
from regard import _core
from regard._bench.memory import megabytes
from regard._bench.timing import race
from regard._report.native import NativeSubject

MODEL = regard.Model.load("HuggingFaceTB/SmolLM2-135M-Instruct")
IDS = MODEL.encode(" ".join(topics["specialnames"].split()))[: MODEL.info.max_length]
SETTINGS = [
    ("float32", 0.0),
    ("float32", 1e-3),
    ("float32", 1e-2),
    ("float32", 1e-1),
    ("int8", 0.0),
]


def new_cache(dtype: str = "float32", layers: int = MODEL.info.layers) -> regard.KVCache:
    cache = regard.KVCache(layers, MODEL.info.kv_heads, MODEL.info.head_dim, dtype=dtype)
    cache.new_sequence()
    return cache


def losses(ids, cache, window=None, tolerance=0.0, report=None) -> list[float]:
    report = report or _core.SkipReport()
    return _core.stream_losses(MODEL._model, ids, cache._cache, window, tolerance, report)


def attention_times() -> dict[tuple, dict]:
    """On the queries and keys of every third layer. The values do not matter, so the keys serve."""
    layers = []
    NativeSubject(MODEL).observe(IDS, lambda heads: layers.append((heads.q, heads.k)))
    layers = layers[1::3]
    caches = {dtype: new_cache(dtype, len(layers)) for dtype in ("float32", "int8")}
    for cache in caches.values():
        for layer, (_, k) in enumerate(layers):
            cache.append(0, k, k, layer)

    def attend(rows: int, dtype: str, tolerance: float) -> None:
        for layer, (q, _) in enumerate(layers):
            caches[dtype].attend([0], q[None, :, -rows:], layer, causal=True, tolerance=tolerance)

    return {
        rows: race({each: functools.partial(attend, rows, *each) for each in SETTINGS}, 4)
        for rows in (len(IDS), 1)
    }


def skipping() -> None:
    times = attention_times()
    for setting in SETTINGS:
        report = _core.SkipReport()
        found = losses(IDS, new_cache(setting[0]), None, setting[1], report)
        prefill, decode = (
            each[SETTINGS[0]].seconds / each[setting].seconds for each in times.values()
        )
        print(
            f"{setting}: perplexity {math.exp(np.mean(found)):.3f}, prefill {prefill:.2f}×, "
            f"decode {decode:.2f}×, {report.skipped / max(report.tiles, 1):.0%} skipped"
        )


def stream(window: int = 128) -> None:
    cache, streamed = new_cache(), []
    for first in range(0, 10 * window, window):
        started = time.perf_counter()
        for at in range(first, first + window):
            streamed += losses(IDS[at : at + 2], cache, window)
        print(
            f"{(time.perf_counter() - started) / window * 1e3:.1f} ms a token,",
            f"{megabytes('VmRSS'):.0f} MB",
        )
    step = window // 8
    ends = range(window + step, 10 * window + 1, step)
    afresh = [losses(IDS[end - window : end + 1], new_cache())[-step:] for end in ends]
    print(
        f"Perplexity {math.exp(np.mean(streamed[window:])):.2f},",
        f"and {math.exp(np.mean(afresh)):.2f} recomputed",
    )


if __name__ == "__main__":
    stream()
    skipping()
