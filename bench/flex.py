"""FlexAttention's variants beside PyTorch's compiled ones: flex.py [speed] [memory]"""

import statistics
import sys
import time
from pathlib import Path

import torch
from torch.nn.attention import flex_attention as stock

import regard.torch
from regard._bench.memory import megabytes
from regard._bench.timing import race

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
from flex_variants import variants


@torch.no_grad()
def speed(heads=8, length=2048):
    qkv = torch.randn(3, 1, heads, length, 64).unbind()
    ratios = []
    for name, (score_mod, mask_mod, _) in variants(1, heads, length, torch.float32).items():
        torch.compiler.reset()
        start = time.perf_counter()
        mask = mask_mod and regard.torch.create_block_mask(mask_mod, 1, heads, length, length)
        ours = regard.torch.flex_attention(*qkv, score_mod, mask)
        first = time.perf_counter() - start
        functions = {
            "ours": regard.torch.flex_attention,
            "theirs": torch.compile(stock.flex_attention),
        }
        calls = {
            key: lambda f=f, given=(score_mod, mask): f(*qkv, *given)
            for key, f in functions.items()
        }
        start = time.perf_counter()
        try:
            torch.testing.assert_close(calls["theirs"](), ours, rtol=1e-3, atol=1e-3)
        except Exception as error:
            print(f"{name} | PyTorch fails: {type(error).__name__}", flush=True)
            continue
        compiling = time.perf_counter() - start
        times = race(calls, 3)
        ratios.append(times["theirs"].seconds / times["ours"].seconds)
        print(
            f"{name} | {times['ours'].seconds * 1e3:.1f} ms | {ratios[-1]:.2f}× | "
            f"first calls {first:.2f} s and {compiling:.1f} s",
            flush=True,
        )
    print(f"Geometric mean | {statistics.geometric_mean(ratios):.2f}×")


def memory(heads=8, length=8192):
    """The process must have done nothing larger before."""

    def train(length):
        score_mod, mask_mod, (table,) = variants(1, heads, length, torch.float32)["a learned table"]
        q, k, v, d_out = (torch.randn(1, heads, length, 64, requires_grad=True) for _ in range(4))
        table.requires_grad_()
        before, start = megabytes(), time.perf_counter()
        mask = regard.torch.create_block_mask(mask_mod, None, None, length, length)
        regard.torch.flex_attention(q, k, v, score_mod, mask).backward(d_out)
        return megabytes() - before - 4 * q.nbytes / 1e6, time.perf_counter() - start

    train(16)  # PyTorch loads parts of itself on first use.
    print("Training a table | {:.1f} MB beyond its tensors | {:.2f} s".format(*train(length)))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["memory", "speed"]:
        globals()[name]()
