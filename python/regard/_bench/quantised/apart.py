"""What must be measured in a process of its own."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import regard
from regard._bench.memory import megabytes
from regard._bench.quantised import decoders


def _peak_megabytes(decode: decoders.Decoder, length: int) -> float:
    tokens = decode(range(1000, 1000 + length))
    for _ in range(4):
        next(tokens)
    return megabytes()


def own_peak(path: str, quantize: str | None, length: int) -> float:
    model = regard.Model.load(path, quantize=quantize)
    return _peak_megabytes(decoders.own_decoder(model), length)


def llama_peak(path: str, mmap: bool, length: int) -> float:
    decode = decoders.llama_decoder(Path(path), length, flash_attn=True, use_mmap=mmap)
    return _peak_megabytes(decode, length)


def fork_times(path: str, flash_attn: bool, ids: list[int]) -> tuple[float, float]:
    decode = decoders.fork_decoder(Path(path), len(ids), flash_attn)
    decoders.warm_up(decode, ids)
    return decoders.time_once(decode, ids)


def run_apart(function: Callable[..., Any], *arguments: object) -> Any:
    job = json.dumps([function.__name__, regard.cpu_info().threads, arguments], default=str)
    command = [sys.executable, "-m", __name__]
    result = subprocess.run(command, input=job, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise ChildProcessError(result.stderr.strip().rpartition("\n")[2])
    return json.loads(result.stdout.split("\0")[1])


if __name__ == "__main__":
    name, threads, given = json.load(sys.stdin)
    regard.set_num_threads(threads)
    # A peer may print too, even as the process ends.
    print(f"\0{json.dumps(globals()[name](*given))}\0", flush=True)
