"""Block masks beside full attention, and what a tolerance costs where it can skip nothing."""

import functools

import numpy as np

import regard
from regard._bench.timing import race

RANDOM = np.random.default_rng(0)


def inputs(heads: int, queries: int, keys: int, size: int, kv_heads: int = 0) -> list[np.ndarray]:
    shapes = [(heads, queries, size), *[(kv_heads or heads, keys, size)] * 2]
    return [RANDOM.standard_normal(shape, np.float32) for shape in shapes]


def ratio(slow, fast, seconds: float = 3) -> float:
    times = race({"slow": slow, "fast": fast}, seconds)
    return times["slow"].seconds / times["fast"].seconds


def patterns(length: int = 8192) -> None:
    qkv = inputs(4, length, length, 64)

    def forward(mask):
        return functools.partial(regard.attention, *qkv, blocks=mask)

    def backward(mask):
        out, state = regard.attention(*qkv, blocks=mask, return_state=True)
        return functools.partial(regard.attention_backward, *qkv, out, state, out, blocks=mask)

    masks = {
        f"random blocks of {size}": regard.BlockMask.from_blocks(
            length, RANDOM.random((length // size,) * 2) < 0.1, size
        )
        for size in (64, 128)
    }
    masks["window and global tokens"] = regard.BlockMask.window(length, (320, 320), 16)
    masks["10 documents"] = regard.BlockMask.documents(np.arange(length) * 10 // length)
    for name, mask in masks.items():
        gains = [ratio(make(None), make(mask)) for make in (forward, backward)]
        print(
            f"{name}: {mask.density:.1%} visible, {gains[0]:.1f}× forward, {gains[1]:.1f}× backward"
        )


def long_window() -> None:
    def call(length: int):
        qkv = inputs(1, length, length, 64)
        return lambda: regard.attention(*qkv, blocks=regard.BlockMask.window(length, (1023, 0)))

    print(f"Ten times the tokens under a window take {ratio(call(2**20), call(104858), 8):.2f}×")


def useless_tolerance() -> None:
    for name, sizes in {
        "prefill of 1,024": (12, 1024, 1024, 64),
        "prefill of 4,096": (4, 4096, 4096, 64),
        "decode": (32, 1, 32768, 128, 8),
        "decode-mqa": (8, 1, 32768, 128, 1),
    }.items():
        call = functools.partial(regard.attention, *inputs(*sizes), causal=True)
        cost = ratio(functools.partial(call, tolerance=1e-3), call)
        print(f"A tolerance on random {name} costs {cost - 1:+.1%}")


if __name__ == "__main__":
    patterns()
    long_window()
    useless_tolerance()
