"""Head sizes, lengths and layouts beside PyTorch, in float32. A cell is its time over ours.

Pass head sizes as arguments to sweep only those.
"""

import functools
import statistics
import sys
import time

import torch

import regard

HEAD_SIZES = [int(size) for size in sys.argv[1:]] or [32, 40, 64, 72, 80, 96, 128, 192, 256]
LENGTHS = [1, 2, 3, 7, 16, 17, 33, 64, 65, 127, 200, 513, 1024, 2049, 16384]


def ratio(ours, theirs) -> float:
    """Both run on PyTorch's threads, so they can take turns without a pause."""
    torch.testing.assert_close(ours(), theirs(), atol=1e-4, rtol=1e-4)
    best = {ours: float("inf"), theirs: float("inf")}
    begun = time.perf_counter()
    # Near 1×, on either side, a tenth of a second could not tell them apart.
    while time.perf_counter() - begun < (0.1 if best[theirs] > 1.1 * best[ours] else 0.5):
        for call in best:
            turn_end = time.perf_counter() + 0.005
            while (start := time.perf_counter()) < turn_end:
                call()
                best[call] = min(best[call], time.perf_counter() - start)
    return best[theirs] / best[ours]


def point(kind: str, layout: str, size: int, length: int) -> float:
    heads = 8 if length <= 2049 or kind == "decode" else 2
    q, k, v = (
        torch.randn(1, heads, rows, size)
        if layout == "BHLD"
        else torch.randn(1, rows, heads, size).transpose(1, 2)
        for rows in (1 if kind == "decode" else length, length, length)
    )
    causal = kind == "causal"
    return ratio(
        functools.partial(regard.attention, q, k, v, causal=causal),
        functools.partial(
            torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=causal
        ),
    )


def main() -> None:
    every = []
    for kind in ("full", "causal", "decode"):
        lengths = LENGTHS[:-1] if kind == "full" else LENGTHS
        for layout in ("BHLD", "BLHD"):
            print(f"\n{kind:<7}{layout}" + "".join(f"{length:>6}" for length in lengths))
            for size in HEAD_SIZES:
                ratios = [point(kind, layout, size, length) for length in lengths]
                print(f"{size:>11}" + "".join(f" {each:5.2f}" for each in ratios), flush=True)
                every += ratios
    print(
        f"\nOf {len(every)} points, {sum(each < 1 for each in every)} are under 1×",
        f"and {sum(each < 0.97 for each in every)} under 0.97×. The least is {min(every):.2f}×,",
        f"and the geometric mean {statistics.geometric_mean(every):.2f}×",
    )


if __name__ == "__main__":
    main()
