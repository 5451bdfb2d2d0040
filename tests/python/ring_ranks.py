"""What each rank of test_distributed.py runs, under torchrun or any other launcher."""

import os
import sys
import time

import pytest
import torch
import torch.distributed as dist

import regard
from helpers import normal
from regard.distributed import gather, ring_attention, split


def compare(group, length, dtype, options, device="cpu", allowance=1):
    whole = [
        normal(2, heads, length, size, seed=heads + size).to(device, dtype)
        for heads, size in [(4, 8), (2, 8), (2, 5)]
    ]
    sinks, d_out = normal(4).to(device).requires_grad_(), normal(2, 4, length, 5).to(device, dtype)
    shares = [split(x, group=group).requires_grad_() for x in whole]
    assert shares[0].shape[-2] <= -(-length // dist.get_world_size(group))
    out = ring_attention(*shares, sinks=sinks, group=group, **options)
    *gradients, d_sinks = torch.autograd.grad(out, [*shares, sinks], split(d_out, group=group))
    dist.all_reduce(d_sinks, group=group)

    exact = [x.cpu().double().requires_grad_() for x in whole]
    expected = regard.attention(*exact, sinks=sinks.cpu(), **options)
    wanted = [expected, *torch.autograd.grad(expected, [*exact, sinks], d_out.cpu().double())]
    found = [*(gather(x.detach(), group=group) for x in [out, *gradients]), d_sinks]
    for ours, theirs in zip(found, wanted, strict=True):
        unit = max(torch.finfo(dtype).eps, 1e-5) * max(theirs.abs().max(), 1)
        assert (ours.cpu() - theirs.cpu()).abs().max() <= allowance * unit


def agree_with_one_process():
    for size in range(1, dist.get_world_size() + 1):
        group = dist.new_group(list(range(size))[::-1])
        if dist.get_rank() >= size:
            continue
        for length in (1, 3, 301):
            compare(group, length, torch.float32, {})
            compare(group, length, torch.float32, {"causal": True, "softcap": 3.0})
        compare(group, 200, torch.bfloat16, {"causal": True})
        compare(group, 200, torch.float64, {"window": (30, 7), "alibi_slopes": [0.1, 0.2, 0.3, 0]})


def refuse_together():
    odd, x = dist.get_rank() == 1, normal(2, 9, 8)
    with pytest.raises(ValueError, match=r"disagree on q .*rank 1 has \(2, 4,"):
        ring_attention(*[x[..., :4] if odd else x] * 3)
    with pytest.raises(ValueError, match="disagree on the options"):
        ring_attention(x, x, x, causal=odd)
    with pytest.raises(ValueError, match="disagree on the options"):
        ring_attention(x, x, x, alibi_slopes=[0.5, float(odd)])
    with pytest.raises(ValueError, match="k has head size 4"):
        ring_attention(x, x[..., :4] if odd else x, x)
    out = ring_attention(x.requires_grad_(), x, x)
    (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        gradient.sum().backward()


def outlive_a_rank():
    """The survivors stay alive, so only the ring can tell those that are not its neighbours."""
    x = normal(2, 9, 8).requires_grad_()
    out = ring_attention(x, x, x)
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match="another rank may have died"):
        out.sum().backward()
    store = dist.distributed_c10d._get_default_store()
    store.add("failed", 1)
    while store.add("failed", 0) < dist.get_world_size() - 1:
        time.sleep(0.01)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if sys.argv[1:] == ["cuda"]:  # Each part's weights and results are rounded there.
        compare(None, 301, torch.float16, {"causal": True}, "cuda", allowance=4)
    else:
        agree_with_one_process()
        refuse_together()
        outlive_a_rank()
    sys.stdout.write("done\n")
    sys.stdout.flush()
    os._exit(0)
