"""How the order of calls and the state of the heap move the workload `short`, beside PyTorch.

With MALLOC_MMAP_THRESHOLD_=131072, every output lies on fresh pages.
"""

import functools
import resource
import statistics
import time

import torch

import regard

q, k, v = torch.randn(3, 32, 12, 64, 32)
CALLS = {
    "Regard": functools.partial(regard.attention, q, k, v),
    "PyTorch": functools.partial(torch.nn.functional.scaled_dot_product_attention, q, k, v),
}

for in_a_row in (1, 30):
    times, faults = {name: [] for name in CALLS}, dict.fromkeys(CALLS, 0)
    for _ in range(600 // in_a_row):
        for name, call in CALLS.items():
            faults[name] -= resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for _ in range(in_a_row):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
            faults[name] += resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for name, each in times.items():
        median = statistics.median(each) * 1e3
        print(f"{in_a_row} in a row, {name}: {median:.2f} ms, {faults[name] / 600:.0f} page faults")
