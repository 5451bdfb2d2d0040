"""Attention over one sequence that is split across the ranks of `torch.distributed`.

Each rank holds two pieces: with P ranks and the sequence cut in 2P, rank r has pieces r and
2P - 1 - r, which gives all ranks the same work under a causal mask. Keys and values travel round
the ring while each rank computes. docs/long-context.md describes it.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import regard
from regard import _core
from regard._request import make_request
from regard._torch import gpu
from regard._torch import tensors as _tensors
from regard._torch.calls import refuse_gradient
from regard._torch.functions import last_derivative
from regard._torch.ring import Relay, Ring

__all__ = ["gather", "ring_attention", "split"]

_TRAINED = ("sinks", "relative_bias")


@dataclass(frozen=True)
class _Piece:
    position: int
    rows: slice
    """Within its rank's share."""


def _pieces(lengths: Sequence[int]) -> list[list[_Piece]]:
    """Each rank's two, from the lengths of the shares."""
    halves = [(length + 1) // 2 for length in lengths]
    sizes = halves + [length // 2 for length in reversed(lengths)]
    starts = list(itertools.accumulate(sizes, initial=0))
    return [
        [_Piece(starts[rank], slice(0, half)), _Piece(starts[-2 - rank], slice(half, length))]
        for rank, (half, length) in enumerate(zip(halves, lengths, strict=True))
    ]


def split(x: Tensor, dim: int = -2, *, group: Any = None) -> Tensor:
    """This rank's share of a whole sequence along `dim`. Split token ids and positions with it."""
    ring = Ring("split", group)
    each, extra = divmod(x.shape[dim], ring.size)
    pieces = _pieces([each + (rank < extra) for rank in range(ring.size)])[ring.rank]
    return torch.cat([x.narrow(dim, p.position, p.rows.stop - p.rows.start) for p in pieces], dim)


def gather(x: Tensor, dim: int = -2, *, group: Any = None) -> Tensor:
    """The whole sequence from each rank's share, on every rank. It has no gradient: detach `x`."""
    ring = Ring("gather", group)

    def describe() -> tuple[int, dict[str, Any]]:
        refuse_gradient("gather", "x", x)
        own = x.movedim(dim, 0)
        return len(own), {
            "dim": dim % x.dim(),
            "the other axes": own.shape[1:],
            "the type": x.dtype,
        }

    with ring.guard():
        lengths = ring.agree(describe)
        own = x.detach().movedim(dim, 0).contiguous()
        whole = own.new_empty(sum(lengths), *own.shape[1:])
        for owner, (share,) in ring.circulate([own], lengths, 0):
            for piece in _pieces(lengths)[owner]:
                whole[piece.position :][: len(share[piece.rows])] = share[piece.rows]
    return whole.movedim(0, dim)


@dataclass(frozen=True)
class _Plan:
    ring: Ring
    lengths: list[int]
    options: dict[str, Any]

    def pairs(self, owner: int) -> Iterator[tuple[int, slice, slice, dict[str, Any]]]:
        """For each piece of our queries and of `owner`'s keys that it may see: the number of
        the first, the rows of both, and the options of their attention."""
        pieces = _pieces(self.lengths)
        left, right = self.options["window"] or (None, None)
        right = 0 if self.options["causal"] else right
        for (number, queries), keys in itertools.product(
            enumerate(pieces[self.ring.rank]), pieces[owner]
        ):
            offset = queries.position - keys.position
            count, key_count = (each.rows.stop - each.rows.start for each in (queries, keys))
            too_late = right is not None and offset + count - 1 + right < 0
            too_early = left is not None and offset - left >= key_count
            if keys is queries or not (too_late or too_early):
                sinks = self.options["sinks"] if keys is queries else None  # They count once.
                yield (
                    number,
                    queries.rows,
                    keys.rows,
                    self.options | {"query_offset": offset, "sinks": sinks},
                )


def _digest(x: Tensor) -> int:
    return zlib.crc32(x.detach().double().cpu().numpy().tobytes())


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _operand(x: Tensor) -> Tensor:
    """Wide, so that no partial result is rounded, where the kernels have that type."""
    return x if gpu.holds(x) else _widened(x)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: _Plan, *_trained: Any) -> Tensor:
        wide = _operand(q)
        results: dict[int, Any] = {}
        for owner, (keys, values) in plan.ring.circulate([k, v], plan.lengths, -2):
            for number, rows, columns, options in plan.pairs(owner):
                own, state = regard.attention(
                    wide[..., rows, :],
                    keys[..., columns, :],
                    values[..., columns, :],
                    return_state=True,
                    **options,
                )
                part, known = (_widened(own), state), results.get(number)
                results[number] = regard.merge(*zip(known, part, strict=True)) if known else part
        out, state = (torch.cat(pair, -2) for pair in zip(results[0], results[1], strict=True))
        ctx.save_for_backward(q, k, v, out.to(wide.dtype), state)
        ctx.plan = plan
        return out.to(q.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        saved = ctx.saved_tensors
        trained = map(ctx.plan.options.get, _TRAINED)
        compute = functools.partial(_RingAttention.gradients, ctx.plan, d_out, *saved)
        return last_derivative("ring_attention", compute, d_out, *saved, *trained)

    @staticmethod
    def gradients(plan: _Plan, d_out: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, state = saved
        wide, d_out = _operand(q), _operand(d_out).contiguous()
        d_q = torch.zeros_like(q, dtype=state.dtype)
        given = {name: plan.options[name] for name in _TRAINED}
        sums = {name: torch.zeros_like(x) for name, x in given.items() if x is not None}
        with plan.ring.guard():
            relay = Relay(plan.ring, plan.lengths)
            for owner, shares in plan.ring.circulate([k, v], plan.lengths, -2):
                d_shares = [d_q.new_zeros(share.shape) for share in shares]
                for _, rows, columns, options in plan.pairs(owner):
                    keys, values = (_operand(share[..., columns, :]) for share in shares)
                    own = (x[..., rows, :] for x in (out, state, d_out))
                    found = regard.attention_backward(
                        wide[..., rows, :], keys, values, *own, **options
                    )
                    d_q[..., rows, :] += found.q
                    d_shares[0][..., columns, :] += found.k
                    d_shares[1][..., columns, :] += found.v
                    for name, total in sums.items():
                        if (part := getattr(found, name)) is not None:
                            total += part
                relay.add(owner, d_shares)
            d_k, d_v = relay.finish()
        return d_q.to(q.dtype), d_k.to(k.dtype), d_v.to(v.dtype), None, *map(sums.get, _TRAINED)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Tensor | None = None,
    relative_bias: Tensor | None = None,
    group: Any = None,
) -> Tensor:
    """Self-attention over a whole sequence, from each rank's share as `split` gives it.

    Every rank of `group` must call it, and its backward pass too. q is (..., H, n, D), k is
    (..., Hkv, n, D) and v is (..., Hkv, n, Dv), where n may differ between ranks. It returns this
    rank's share of the output. The gradients of `sinks` and `relative_bias` are this rank's parts
    of their sums.
    """
    function = "ring_attention"
    ring = Ring(function, group)
    options: dict[str, Any] = {
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap,
    }
    options |= {"alibi_slopes": alibi_slopes, "sinks": sinks, "relative_bias": relative_bias}
    inputs = {"q": q, "k": k, "v": v}

    def describe() -> tuple[int, dict[str, Any]]:
        if not isinstance(q, Tensor):
            raise TypeError(f"{function}: q is of type {type(q).__name__}, expected a torch tensor")
        request = make_request(function, inputs, {}, **options)
        views = _core.Views(gpu.kind_for(q).describe, function, request.arrays)
        _core.Call(function, views, request.scalars)
        refuse_gradient(function, "alibi_slopes", request.arrays.get("alibi_slopes"))
        if k.shape[-2] != q.shape[-2]:
            raise ValueError(
                f"{function}: k has length {k.shape[-2]}, expected {q.shape[-2]} like q"
            )
        inputs.update({name: _tensors.autocast(x) for name, x in inputs.items()})
        options.update({name: request.arrays.get(name) for name in (*_TRAINED, "alibi_slopes")})
        facts = {
            f"{name} without its length": (*x.shape[:-2], x.shape[-1], x.dtype)
            for name, x in inputs.items()
        }
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in request.arrays.values())
        given = {name: _digest(x) for name, x in request.arrays.items() if name not in inputs}
        return q.shape[-2], facts | {
            "the options": (request.scalars, given),
            "the need for gradients": trains,
        }

    with ring.guard():
        plan = _Plan(ring, ring.agree(describe), options)
        with torch.autocast(q.device.type, enabled=False):
            out: Tensor = _RingAttention.apply(*inputs.values(), plan, *map(options.get, _TRAINED))
    return out
