"""One call of attention, on its way from a public function or an adapter to the library."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from regard import _arrays, _core
from regard._kinds import Kind, are_tensors, sum_dtype
from regard._scalars import flag, integer, number, refuse_type

call_counts: Counter[str] = Counter()
"""Calls on torch tensors, by where they ran."""


@dataclass(slots=True)
class Request:
    """Arguments by name. What the caller left out is absent."""

    function: str
    arrays: dict[str, Any]
    scalars: dict[str, float]
    heads_inner: bool = False
    """Whether to lay the output out as (..., Lq, H, Dv), under the same shape."""


def _window(function: str, window: Any) -> dict[str, float]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        refuse_type(function, "window", window, "a pair (left, right), with None for an open side")
    return {
        side: integer(function, f"the {side} side of window", width)
        for side, width in zip(("left", "right"), window, strict=True)
        if width is not None
    }


def make_request(function: str, inputs: dict[str, Any], **options: Any) -> Request:
    """Sorts options into scalars and arrays of the same kind as `inputs`."""
    kind: Kind = _arrays
    if are_tensors(function, inputs):
        from regard import _tensors

        kind = _tensors
    request = Request(function, inputs, {})
    for name, value in options.items():
        if name == "causal":
            request.scalars[name] = flag(function, name, value)
        elif value is None and not name.endswith("_offsets"):
            continue
        elif name in ("scale", "softcap"):
            request.scalars[name] = number(function, name, value)
        elif name == "window":
            request.scalars.update(_window(function, value))
        elif name == "query_offset" and isinstance(value, (int, np.integer)):
            request.scalars[name] = integer(function, name, value)
        else:
            request.arrays[name] = kind.adopt(function, name, value)
    return request


def allocate_output(kind: Kind, shape: tuple[int, ...], dtype: int, heads_inner: bool) -> Any:
    if not heads_inner or len(shape) < 3:
        return kind.empty(shape, dtype)
    return kind.empty((*shape[:-3], shape[-2], shape[-3], shape[-1]), dtype).swapaxes(-2, -3)


def forward(kind: Kind, request: Request, want_lse: bool, want_state: bool) -> tuple[Any, Any, Any]:
    """Runs the kernel. Returns the output, and the log-sum-exp and the state or None for each."""
    function = request.function
    arrays = {name: kind.describe(function, name, array) for name, array in request.arrays.items()}
    call = _core.Call(function, arrays, request.scalars)
    shape, dtype = call.out_shape, arrays["q"][1]
    out = allocate_output(kind, shape, dtype, request.heads_inner)
    lse = kind.empty(shape[:-1], sum_dtype(dtype)) if want_lse else None
    state = kind.empty((*shape[:-1], 2), sum_dtype(dtype)) if want_state else None
    call.forward(
        kind.describe(function, "out", out),
        None if lse is None else kind.describe(function, "lse", lse),
        None if state is None else kind.describe(function, "state", state),
        kind.executor(),
    )
    return out, lse, state


def run(request: Request, return_lse: bool = False, return_state: bool = False) -> Any:
    """The output alone, or a tuple of it and whichever of the others were asked for."""
    want_lse = flag(request.function, "return_lse", return_lse)
    want_state = flag(request.function, "return_state", return_state)
    if isinstance(request.arrays["q"], np.ndarray):
        out, lse, state = forward(_arrays, request, want_lse, want_state)
    else:
        from regard import _tensors

        _tensors.refuse_gradients(request.function, request.arrays)
        out, lse, state = forward(_tensors, request, want_lse, want_state)
        call_counts["regard"] += 1
    if want_lse:
        return (out, lse, state) if want_state else (out, lse)
    return (out, state) if want_state else out
