"""Regard on a GPU, beside each back end of PyTorch's attention and compiled FlexAttention."""

import functools
import os

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from triton.testing import do_bench

import regard
import regard.flash_attn

BACK_ENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
flex = torch.compile(flex_attention, dynamic=False)


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def milliseconds(call):
    return do_bench(call, warmup=5, rep=30, return_mode="median")


def back_ends(**options):
    def attend(back_end, *inputs):
        with sdpa_kernel(back_end):
            return torch.nn.functional.scaled_dot_product_attention(*inputs, **options)

    return {name: functools.partial(attend, back_end) for name, back_end in BACK_ENDS.items()}


def compare(title, inputs, peers, **options):
    """Prints our times, forward and in training, and our speed over each peer's."""
    trained = [*inputs, *(x for x in options.values() if getattr(x, "requires_grad", False))]
    d_out = torch.randn_like(inputs[0])

    def times(attend):
        with torch.no_grad():
            forward = milliseconds(lambda: attend(*inputs))
        return forward, milliseconds(lambda: torch.autograd.grad(attend(*inputs), trained, d_out))

    ours = functools.partial(regard.attention, **options)
    expected, own = ours(*inputs), times(ours)
    row = [title, f"{own[0]:.2f} / {own[1]:.2f} ms"]
    for name, peer in peers.items():
        try:
            found, theirs = peer(*inputs), times(peer)
        except RuntimeError:
            row.append(f"{name} cannot")
            continue
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)
        row.append(f"{name} {theirs[0] / own[0]:.2f} / {theirs[1] / own[1]:.2f}×")
    print(" | ".join(row))


def dense():
    for size in (64, 128):
        for length in (2048, 4096, 8192, 16384):
            inputs = [randn(16384 // length, 2048 // size, length, size) for _ in "qkv"]
            for causal in (False, True):
                title = f"{length} × {size}{', causal' * causal}"
                compare(title, inputs, back_ends(is_causal=causal), causal=causal)


def variants(length=8192, heads=16):
    inputs = [randn(1, heads, length, 128) for _ in "qkv"]
    ids = torch.arange(length, device="cuda") // 700
    same = create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, length, length)
    peers = back_ends(attn_mask=ids[:, None] == ids) | {
        "flex": functools.partial(flex, block_mask=same)
    }
    compare("documents", inputs, peers, blocks=regard.BlockMask.documents(ids.cpu()))

    bias = randn(1, heads, length, length)
    biased = functools.partial(flex, score_mod=lambda s, b, h, i, j: s + bias[0, h, i, j])
    compare("trainable bias", inputs, back_ends(attn_mask=bias) | {"flex": biased}, bias=bias)

    sinks = randn(heads)
    past = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length)

    def flex_with_sinks(*qkv):
        out, lse = flex(*qkv, block_mask=past, return_lse=True)
        return (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(out.dtype)

    compare("sinks, causal", inputs, {"flex": flex_with_sinks}, causal=True, sinks=sinks)


@torch.no_grad()
def decoding():
    os.environ["REGARD_CUDA"] = "1"
    for batch, length in ((1, 131072), (16, 8192), (64, 4096)):
        caches, q = randn(2, batch, length, 8, 128), randn(batch, 1, 32, 128)
        table = torch.randperm(batch * length // 256, device="cuda").view(batch, -1)
        limit = milliseconds(functools.partial(torch.sum, caches.view(torch.float32)))
        for layout, seen, pages in (
            ("rows", caches, None),
            ("pages", caches.view(2, -1, 256, 8, 128), table),
        ):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                regard.flash_attn.flash_attn_with_kvcache(q, *seen, block_table=pages)
            own = milliseconds(graph.replay)
            print(
                f"decoding {batch} × {length} in {layout} | {own:.3f} ms | "
                f"{caches.nbytes / own / 1e6:.0f} GB/s, {limit / own:.0%} of a plain read's"
            )


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: forward / training")
    dense()
    decoding()
    variants()
