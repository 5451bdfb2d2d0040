"""all-MiniLM-L6-v2 in ONNX Runtime, alone and through regard.onnx. Ratios are its figure over ours.

For 8,192 tokens its table of positions is repeated. Memory is the rise in the process's peak.
"""

import functools
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import regard.onnx
from regard._bench.memory import forget_peak, megabytes
from regard._bench.timing import race

LONG = 8192
SESSIONS = {"theirs": onnxruntime.InferenceSession, "ours": regard.onnx.session}


def inputs(batch: int, length: int) -> dict:
    ids = np.random.default_rng(0).integers(1000, 9000, (batch, length))
    lengths = np.linspace(length, length // 2, batch)[:, None]
    mask = np.int64(np.arange(length) < lengths)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


def compare(sessions: dict, batch: int, length: int) -> None:
    calls = {
        name: functools.partial(each.run, None, inputs(batch, length))
        for name, each in sessions.items()
    }
    difference = abs(calls["ours"]()[0] - calls["theirs"]()[0]).max()
    times = race(calls, 3, idle=0.1)
    ours, theirs = times["ours"].seconds, times["theirs"].seconds
    print(f"{batch} × {length}: {ours * 1e3:.2f} ms, {theirs / ours:.2f}×, within {difference:.1e}")


def lengthened(path: str, to: Path) -> Path:
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        if "position" in tensor.name:
            longer = (
                np.arange(LONG)[None] if "ids" in tensor.name else np.resize(array, (LONG, 384))
            )
            tensor.CopyFrom(onnx.numpy_helper.from_array(longer, tensor.name))
    onnx.save(model, to)
    return to


def memory(name: str, path: Path) -> tuple[float, float]:
    session = SESSIONS[name](path)
    forget_peak()
    before = megabytes()
    session.run(None, inputs(1, LONG))
    return megabytes() - before, megabytes()


def main() -> None:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    sessions = {name: make(path) for name, make in SESSIONS.items()}
    for batch, length in [
        *((1, n) for n in (1, 4, 16, 32, 64, 128, 256, 512)),
        (32, 16),
        (32, 128),
    ]:
        compare(sessions, batch, length)
    with tempfile.TemporaryDirectory() as folder:
        long = lengthened(path, Path(folder) / "long.onnx")
        for name in SESSIONS:
            with multiprocessing.get_context("spawn").Pool(1) as apart:
                rise, peak = apart.apply(memory, (name, long))
            print(f"{name}: {rise:.0f} MB for {LONG} tokens, and {peak:.0f} MB in all")
        compare({name: make(long) for name, make in SESSIONS.items()}, 1, LONG)


if __name__ == "__main__":
    main()
