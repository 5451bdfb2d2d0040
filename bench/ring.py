"""Two ranks of one thread beside one process with two: torchrun --nproc-per-node 2 bench/ring.py"""

import time

import torch
import torch.distributed as dist

import regard
from regard.distributed import gather, ring_attention, split


def step(attend, inputs) -> tuple[float, float, torch.Tensor]:
    started = time.perf_counter()
    out = attend(*inputs, causal=True)
    forward = time.perf_counter()
    torch.autograd.grad(out, inputs, out)
    return forward - started, time.perf_counter() - started, out.detach()


def main() -> None:
    dist.init_process_group("gloo")
    whole = torch.randn(3, 1, 4, 16384, 64, generator=torch.Generator().manual_seed(0))
    shares = [split(x).requires_grad_() for x in whole]
    ring, alone = [], []
    for _ in range(4):
        torch.set_num_threads(1)
        dist.barrier()
        *times, share = step(ring_attention, shares)
        slowest = torch.tensor(times)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        ring.append(slowest)
        joined = gather(share)
        if dist.get_rank() == 0:
            torch.set_num_threads(dist.get_world_size())
            *times, out = step(regard.attention, [x.requires_grad_() for x in whole.clone()])
            torch.testing.assert_close(joined, out)
            alone.append(torch.tensor(times))
    dist.barrier()
    if alone:
        forward, both = torch.stack(alone).amin(0) / torch.stack(ring).amin(0)
        print(f"The ring has {forward:.0%} of the speed forward, and {both:.0%} with backward")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
