"""Regard and llama.cpp behind one interface, on token ids. As a program, it prints one's peak memory."""

import re
import sys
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
    info = model._model.info()

    def decode(ids: Sequence[int]) -> Iterator[int]:
        cache = regard.KVCache(info.layers, info.kv_heads, info.head_dim, dtype="float16")
        cache.new_sequence()
        run = _core.Generation(
            model=model._model,
            arrays=_arrays.views(prompt=np.array(ids, np.int64)),
            cache=cache._cache,
            skipped=0,
            max_tokens=None,
            temperature=0,
            top_k=None,
            top_p=1,
            seed=None,
            window=None,
            tolerance=0,
            report=_core.SkipReport(),
        )
        yield from iter(run.next, None)
        raise ValueError("the model came to a stop token within the tokens that are timed")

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


def llama_logits(path: Path, texts: NDArray[np.int64]) -> NDArray[np.float32]:
    model = _llama(path, texts.shape[1], logits_all=True, flash_attn=True)
    logits = []
    for ids in texts:
        model.reset()
        model.eval(ids.tolist())
        logits.append(model.scores[: len(ids)].copy())
    return np.stack(logits)


def _print_peak_megabytes(runner: str, path: str, option: str, length: str) -> None:
    if runner == "regard":
        decode = own_decoder(regard.Model.load(path, quantize=option or None))
    else:
        decode = llama_decoder(Path(path), int(length), flash_attn=True, use_mmap=option == "mmap")
    tokens = decode(range(1000, 1000 + int(length)))
    for _ in range(4):
        next(tokens)
    # The peak that getrusage gives may be the parent's.
    found = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(int(found[0]) * 1024 / 1e6)


if __name__ == "__main__":
    _print_peak_megabytes(*sys.argv[1:])
