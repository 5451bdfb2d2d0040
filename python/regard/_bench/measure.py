"""Measures one workload: Regard, the hardware's limit and each peer, in the same run."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import regard
from regard import _arrays, _core
from regard._bench.quantised.rows import attempt
from regard._bench.tasks import Call, Task, prepare
from regard._bench.timing import race
from regard._bench.workloads import Workload
from regard._kinds import DTYPE_NUMBERS, Kind, is_tensor

# The largest difference from a peer, as a fraction of the largest output.
_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# Regard itself as a peer, on the workloads with dropout, of prefill and of decoding.
WITHOUT_DROPOUT = "no dropout"
PAGED = "paged cache"
INT8 = "int8 cache"
ROUNDED = "int8 precision"
_PEAK_ROUNDS = 5_000_000  # About 10 ms.


@dataclass(frozen=True)
class PeerResult:
    seconds: float | None = None
    spread: float | None = None
    ratio: float | None = None
    """The peer's time over Regard's: above 1, Regard is faster."""
    error: str | None = None
    """Why the peer could not be timed."""


@dataclass(frozen=True)
class Result:
    workload: Workload | Task
    seconds: float
    spread: float
    speed: float
    limit: float
    unit: str
    """Of `speed` and `limit`: GFLOP/s, or GB/s of K and V or of weights."""
    share_of_limit: float
    peers: dict[str, PeerResult]


def _as_float64(array: Any) -> NDArray[np.float64]:
    return np.asarray(array.double() if is_tensor(array) else array, np.float64)


def _own_step(
    work: Workload, kind: Kind, inputs: list[Any], **more: Any
) -> Callable[[], Sequence[Any]]:
    """A call that gives the output, and for training the gradients of q, k and v."""
    q, k, v, d_out = inputs
    if work.additive_weights is not None:
        w = kind.adopt("bench", "w", work.additive_weights)
        return lambda: [regard.additive_attention(q, k, v, w)]
    options: dict[str, Any] = {
        "causal": work.causal,
        "window": (work.window - 1, 0) if work.window else None,
        "mask": kind.adopt("bench", "mask", work.dense_mask()) if work.padded else None,
        "dropout": work.dropout,
        **more,
    }
    if is_tensor(q) or not work.backward:
        return _step(work, functools.partial(regard.attention, q, k, v, **options), inputs)

    def without_autograd() -> Sequence[Any]:
        out, state = regard.attention(q, k, v, seed=0, return_state=True, **options)
        gradients = regard.attention_backward(q, k, v, out, state, d_out, seed=0, **options)
        return out, gradients.q, gradients.k, gradients.v

    return without_autograd


def _cached_step(
    work: Workload, dtype: str, inputs: list[Any], **more: Any
) -> Callable[[], Sequence[Any]]:
    q, k, v, _ = inputs
    cache = regard.KVCache(1, work.kv_heads, work.head_dim, dtype=dtype)
    sequences = [cache.new_sequence() for _ in range(work.batch)]
    for sequence, keys, values in zip(sequences, k, v, strict=True):
        cache.append(sequence, keys, values)
    return lambda: [cache.attend(sequences, q, causal=work.causal, **more)]


def _own_variants(
    work: Workload, kind: Kind, dtype: str, inputs: list[Any]
) -> dict[str, Callable[[], Any]]:
    if work.dropout:
        return {WITHOUT_DROPOUT: _own_step(replace(work, dropout=0.0), kind, inputs)}
    if work.group == "decoding" and dtype != "float64":
        return {
            PAGED: _cached_step(work, dtype, inputs),
            INT8: _cached_step(work, "int8", inputs),
            ROUNDED: _cached_step(work, "int8", inputs, precision="int8"),
        }
    if work.group in ("prefill", "masked", "custom") and not work.backward:
        return {ROUNDED: _own_step(work, kind, inputs, precision="int8")}
    return {}


def _step(
    work: Workload, forward: Callable[[], Any], inputs: list[Any]
) -> Callable[[], Sequence[Any]]:
    if not work.backward:
        return lambda: [forward()]
    from regard._torch.peers import with_gradients

    return functools.partial(with_gradients, forward, inputs)


def _agreeing(
    make: Callable[[], tuple[Call, Sequence[Any]]], ours: Sequence[Any], dtype: str
) -> Call | str:
    """`make` gives a peer's call and results. Returns the call if those agree with `ours`, or else
    why it cannot be timed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = attempt(make)
    if isinstance(made, str):
        return made
    call, results = made
    for theirs, own in zip(results, ours, strict=True):
        if isinstance(own, str):  # A peer that computes in 16 bits soon takes another word.
            length = None if dtype == "float32" else 2
            if theirs[:length] != own[:length]:
                return f"outputs differ: {theirs!r} against {own!r}"
            continue
        difference = np.abs(_as_float64(theirs) - _as_float64(own)).max()
        if not difference <= _TOLERANCES[dtype] * np.abs(_as_float64(theirs)).max():
            return f"outputs differ by {difference:.3g}"
    return call


def _peer(name: str, work: Workload, inputs: list[Any]) -> tuple[Call, Sequence[Any]]:
    from regard._torch.peers.attention import PEERS

    def step(work: Workload) -> Callable[[], Sequence[Any]]:
        return _step(work, PEERS[name](work, *inputs[:3]), inputs)

    call = step(work)
    return call, (step(replace(work, dropout=0.0)) if work.dropout else call)()


@dataclass(frozen=True)
class _Limit:
    call: Callable[[], float]
    """Runs at the limit, and returns its amount of work."""
    amount: float
    """Ours."""
    unit: str


def _peak(kind: Kind, dtype: str, flop: float) -> _Limit:
    call = functools.partial(_core.exercise, DTYPE_NUMBERS[dtype], _PEAK_ROUNDS, kind.executor())
    return _Limit(call, flop, "GFLOP/s")


def _bandwidth(kind: Kind, size: int, passes: int = 1) -> _Limit:
    buffer = kind.empty([max(size // 4, 1 << 16)], DTYPE_NUMBERS["float32"])
    buffer[:] = 1
    described = kind.describe("bench", "buffer", buffer)
    return _Limit(
        functools.partial(_core.read_through, described, kind.executor()), size * passes, "GB/s"
    )


def _limit(work: Workload, kind: Kind, dtype: str) -> _Limit:
    if not work.memory_bound:
        return _peak(kind, dtype, work.flop)
    begin, end = work.key_range()
    keys = int((end.max(axis=1) - begin.min(axis=1)).sum())
    size = _arrays.numpy_type(DTYPE_NUMBERS[dtype]).itemsize
    return _bandwidth(kind, 2 * keys * work.kv_heads * work.head_dim * size)


def _time(
    work: Workload | Task, call: Call, limit: _Limit, peers: dict[str, Call | str], seconds: float
) -> Result:
    ready = {name: peer for name, peer in peers.items() if not isinstance(peer, str)}
    timings = race({"regard": call, "limit": limit.call, **ready}, seconds)
    own = timings["regard"]
    speed, most = limit.amount / own.seconds / 1e9, limit.call() / timings["limit"].seconds / 1e9
    results = {
        name: PeerResult(error=peer)
        if isinstance(peer, str)
        else PeerResult(
            timings[name].seconds, timings[name].spread, timings[name].seconds / own.seconds
        )
        for name, peer in peers.items()
    }
    return Result(work, own.seconds, own.spread, speed, most, limit.unit, speed / most, results)


def _measure_task(task: Task, dtype: str, peers: Sequence[str], seconds: float) -> Result:
    """Regard runs on its own threads, as it does for its users."""
    with contextlib.ExitStack() as stack:
        own = prepare(task, dtype, stack)

        def peer() -> tuple[Call, Sequence[Any]]:
            from regard._torch.peers.models import prepare_peer

            call = prepare_peer(task, dtype, own.inputs)
            return call, [call()]

        ours = [own.call()]
        others: dict[str, Call | str] = {
            name: _agreeing(peer, ours, dtype) if name == "pytorch" else "is only for attention"
            for name in peers
        }
        if own.passes:
            limit = _bandwidth(_arrays, own.weight_bytes, own.passes)
        else:
            limit = _peak(_arrays, "float32", own.flop)
        return _time(task, own.call, limit, {**others, **own.variants}, seconds)


def measure(work: Workload | Task, dtype: str, peers: Sequence[str], seconds: float) -> Result:
    """With peers, every contestant gets the same torch tensors and PyTorch's threads."""
    if isinstance(work, Task):
        return _measure_task(work, dtype, peers, seconds)
    # Until glibc has freed so large a block, as it has in any model's process, it gives memory back
    # after some calls and not after others. The unlucky one then faults on every page it writes.
    np.empty(30 << 20, np.uint8)
    kind: Kind = _arrays
    if peers:
        from regard._torch import tensors as _tensors

        kind = _tensors
    inputs = []
    for array in work.inputs(dtype):  # In the kind's own memory, with its usual alignment.
        inputs.append(kind.empty(array.shape, DTYPE_NUMBERS[dtype]))
        inputs[-1][...] = kind.adopt("bench", "input", array)
    if peers and work.backward:
        for tensor in inputs[:3]:
            tensor.requires_grad_()
    call = _own_step(work, kind, inputs)
    ours = _own_step(replace(work, dropout=0.0), kind, inputs)()  # No two libraries drop alike.
    others = {
        name: _agreeing(functools.partial(_peer, name, work, inputs), ours, dtype) for name in peers
    }
    variants = _own_variants(work, kind, dtype, inputs)
    return _time(work, call, _limit(work, kind, dtype), {**others, **variants}, seconds)
