"""Regard, llama.cpp and its fork ik_llama.cpp behind one interface, on token ids."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import regard
from regard import _arrays, _core

GENERATED = 32
Decoder = Callable[[Sequence[int]], Iterator[int]]
"""Reads a prompt, and gives the likeliest token again and again."""


def own_decoder(model: regard.Model) -> Decoder:
    """Without drafts, so that each token takes a step."""

    def decode(ids: Sequence[int]) -> Iterator[int]:
        scheduler = _core.Scheduler(model._model, drafts=False)
        options = _core.RequestOptions()
        options.stop_at([])
        scheduler.submit(_arrays.views(prompt=np.array(ids, np.int64)), options, 0)
        while scheduler.busy():
            yield from (event.token for event in scheduler.step() if event.token is not None)

    return decode


def _llama(path: Path, length: int, **options: Any) -> Any:
    import llama_cpp

    threads = regard.cpu_info().threads
    return llama_cpp.Llama(
        str(path),
        n_ctx=length + 2 * GENERATED,
        n_threads=threads,
        n_threads_batch=threads,
        verbose=False,
        **options,
    )


def llama_decoder(path: Path, length: int, **options: bool) -> Decoder:
    """For prompts of up to `length` tokens."""
    import llama_cpp

    model = _llama(path, length, **options)

    def decode(ids: Sequence[int]) -> Iterator[int]:
        model.reset()
        while True:
            model.eval(ids)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            ids = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield ids[0]

    return decode


def fork_decoder(path: Path, length: int, flash_attn: bool) -> Decoder:
    """Its libraries have the names of llama.cpp's, so one process cannot have both."""
    from ik_llama_cpp import _internals as fork

    model = fork.IkModel(str(path))
    context = fork.IkContext(
        model,
        n_ctx=length + 2 * GENERATED,
        n_threads=regard.cpu_info().threads,
        flash_attn=flash_attn,
    )

    def decode(ids: Sequence[int]) -> Iterator[int]:
        context.kv_cache_clear()
        read = 0
        while context.decode(fork.make_batch_range(list(ids), pos_start=read)) == 0:
            read += len(ids)
            ids = [int(np.ctypeslib.as_array(context.get_logits(), (model.n_vocab,)).argmax())]
            yield ids[0]
        raise ValueError("ik_llama.cpp cannot decode")

    return decode


def warm_up(decode: Decoder, ids: Sequence[int]) -> None:
    """The first call pages the weights in."""
    next(decode(ids[:64]))


def time_once(decode: Decoder, ids: Sequence[int]) -> tuple[float, float]:
    """To the first token, and for each later one."""
    time.sleep(0.05)  # Until the last contestant's threads are idle.
    start = time.perf_counter()
    tokens = decode(ids)
    next(tokens)
    first = time.perf_counter()
    for _ in itertools.islice(tokens, GENERATED):
        pass
    return first - start, (time.perf_counter() - first) / GENERATED


def llama_logits(path: Path, texts: NDArray[np.int64]) -> NDArray[np.float32]:
    model = _llama(path, texts.shape[1], logits_all=True, flash_attn=True)
    logits = []
    for ids in texts:
        model.reset()
        model.eval(ids.tolist())
        logits.append(model.scores[: len(ids)].copy())
    return np.stack(logits)
