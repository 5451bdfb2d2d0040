"""Attention's weights, and statistics of them. docs/inspection.md describes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from regard import _core
from regard._kinds import DTYPE_NUMBERS, Array, ArrayLike, sum_dtype
from regard._options import InspectionOptions, refuse_unknown
from regard._request import kind_of, make_request
from regard._scalars import integer

_MOST_LISTED = 1024


@dataclass(frozen=True, kw_only=True)
class AttentionStats:
    entropy: Any
    """(..., H, Lq): -Σ w·ln w over the keys."""
    mean_distance: Any
    """(..., H, Lq): the weighted mean of |position - key index|."""
    received: Any
    """(..., H, Lk): each key's weight, summed over the queries."""
    top_keys: Any
    """(..., H, Lq, top_k) in int32, the heaviest first. -1 where no more keys have any weight."""
    top_weights: Any
    target_weights: Any
    """(..., H, Lq, T), or None without `targets`."""


class _Call:
    """Checked, so that no result is allocated for a wrong one."""

    def __init__(
        self, function: str, q: Any, k: Any, options: dict[str, Any], **lists: Any
    ) -> None:
        refuse_unknown(function, options, InspectionOptions.__annotations__)
        given = {name: each for name, each in lists.items() if each is not None}
        self._function = function
        self.kind = kind_of(function, {"q": q, "k": k})
        self.request = make_request(function, {"q": q, "k": k}, given, **options)
        self._inputs = _core.Views(self.kind.describe, function, self.request.arrays | {"v": k})
        *self.heads, self.queries, _ = _core.Call(
            function, self._inputs, self.request.scalars
        ).out_shape
        self.keys: int = k.shape[-2]

    def empty(self, *inner: int, dtype: int | None = None) -> Any:
        own = sum_dtype(self._inputs.dtype("q")) if dtype is None else dtype
        return self.kind.empty((*self.heads, *inner), own)

    def run(self, results: dict[str, Any]) -> None:
        views = _core.Views(self.kind.describe, self._function, results)
        getattr(_core, self._function)(
            self._inputs, self.request.scalars, views, self.kind.executor()
        )


def attention_weights(
    q: Array,
    k: Array,
    *,
    rows: ArrayLike | None = None,
    resolution: int | tuple[int, int] | None = None,
    **options: Any,
) -> Array | Any:
    """The softmax weights that `attention` would use, (..., H, Lq, Lk), without a gradient.

    Args:
        q: As in `attention`, like `k` and `options`. It takes no dropout.
        rows: The indices of the queries to give rows for.
        resolution: The most rows and columns, or one number for both. A cell then has the weight on
            its keys, averaged over its queries. Chosen `rows` are not pooled.
    """
    function = "attention_weights"
    call = _Call(function, q, k, options, rows=rows)
    size = [call.queries, call.keys]
    if resolution is not None:
        sides = resolution if isinstance(resolution, (tuple, list)) else (resolution, resolution)
        if len(sides) != 2:
            raise ValueError(f"{function}: resolution is {resolution}, expected (rows, columns)")
        size = [
            min(a, integer(function, "resolution", b, 1)) for a, b in zip(size, sides, strict=True)
        ]
    if rows is not None:
        shape = call.request.arrays["rows"].shape
        if len(shape) != 1:
            raise ValueError(f"{function}: rows has shape {tuple(shape)}, expected one axis")
        size[0] = shape[0]
    out = call.empty(*size)
    if rows is None or size[0] > 0:  # An empty list has no integer type.
        call.run({"out": out})
    return out


def attention_stats(
    q: Array, k: Array, *, top_k: int = 1, targets: ArrayLike | None = None, **options: Any
) -> AttentionStats:
    """Statistics of the softmax weights, in memory linear in the lengths, without a gradient.

    Args:
        q: As in `attention`, like `k` and `options`. It takes no dropout.
        top_k: How many of each query's heaviest keys to list.
        targets: Key indices that broadcast to (..., H, Lq, T), so (T,) for the same keys in every
            row. An index that no key has gets a weight of 0.
    """
    function = "attention_stats"
    call: _Call = _Call(function, q, k, options, targets=targets)
    top = integer(function, "top_k", top_k, 0, _MOST_LISTED)
    results = {
        "entropy": call.empty(call.queries),
        "mean_distance": call.empty(call.queries),
        "received": call.empty(call.keys),
        "top_keys": call.empty(call.queries, top, dtype=DTYPE_NUMBERS["int32"]),
        "top_weights": call.empty(call.queries, top),
        "target_weights": None,
    }
    if targets is not None:
        count = (1, *call.request.arrays["targets"].shape)[-1]
        integer(function, "the last axis of targets", count, 0, _MOST_LISTED)
        results["target_weights"] = call.empty(call.queries, count)
    call.run(results)
    return AttentionStats(**results)
