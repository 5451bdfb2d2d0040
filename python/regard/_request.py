"""One call of attention, on its way from a public function or an adapter to the library."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from regard import _core
from regard._kinds import Kind, kind_of, sum_dtype
from regard._scalars import flag, integer, number, refuse_type

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", "w")


@dataclass
class Request:
    """Arguments by name. What the caller left out is absent."""

    function: str
    arrays: dict[str, Any]
    scalars: dict[str, Any]
    heads_inner: bool = False
    """Whether outputs are laid out as (..., L, H, D), under their usual shapes."""


def _window(function: str, window: Any) -> dict[str, int]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        refuse_type(function, "window", window, "a pair (left, right), with None for an open side")
    return {
        side: integer(function, f"the {side} side of window", width)
        for side, width in zip(("left", "right"), window, strict=True)
        if width is not None
    }


def make_request(
    function: str, inputs: dict[str, Any], required: dict[str, Any], **options: Any
) -> Request:
    """Sorts arguments into scalars and arrays. `inputs` are arrays of one kind, and `required` and
    the options that are arrays are made that kind."""
    kind = kind_of(function, inputs)
    arrays = dict(inputs)
    scalars: dict[str, Any] = {}
    for name, value in required.items():
        if value is None:
            refuse_type(function, name, value, "an array")
        arrays[name] = kind.adopt(function, name, value)
    for name, value in options.items():
        if value is None:
            continue
        if name == "causal":
            scalars[name] = flag(function, name, value)
        elif name in ("scale", "softcap", "dropout"):
            scalars[name] = number(function, name, value)
        elif name == "seed":
            scalars[name] = integer(function, name, value, 0, 2**64 - 1)
        elif name == "window":
            scalars.update(_window(function, value))
        elif name == "query_offset" and isinstance(value, (int, np.integer)):
            scalars[name] = integer(function, name, value)
        else:
            arrays[name] = kind.adopt(function, name, value)
    return Request(function, arrays, scalars)


def allocate(empty: Any, shape: Sequence[int], dtype: Any, heads_inner: bool) -> Any:
    if not heads_inner or len(shape) < 3:
        return empty(shape, dtype)
    return empty((*shape[:-3], shape[-2], shape[-3], shape[-1]), dtype).swapaxes(-2, -3)


def describe_all(kind: Kind, function: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: kind.describe(function, name, x) for name, x in arrays.items() if x is not None}


def forward(kind: Kind, request: Request, want_lse: bool, want_state: bool) -> tuple[Any, Any, Any]:
    """Runs the kernel. Returns the output, and the log-sum-exp and the state or None for each."""
    arrays = describe_all(kind, request.function, request.arrays)
    call = _core.Call(request.function, arrays, request.scalars)
    shape, dtype = call.out_shape, arrays["q"][1]
    out = allocate(kind.empty, shape, dtype, request.heads_inner)
    lse = kind.empty(shape[:-1], sum_dtype(dtype)) if want_lse else None
    state = kind.empty((*shape[:-1], 2), sum_dtype(dtype)) if want_state else None
    outputs = describe_all(kind, request.function, {"out": out, "lse": lse, "state": state})
    call.forward(outputs, kind.executor())
    return out, lse, state


def backward(
    kind: Kind, request: Request, inputs: dict[str, Any], wanted: Sequence[str]
) -> dict[str, Any]:
    """Runs the backward kernel on `inputs`: out, state, d_out and perhaps d_lse.

    The gradients are as the library gives them, which `kind.fit` makes like their inputs.
    """
    arrays = describe_all(kind, request.function, request.arrays)
    call = _core.Call(request.function, arrays, request.scalars)
    shapes = dict(zip("qkv", call.gradient_shapes, strict=True))
    gradients = {
        name: allocate(kind.empty, shapes[name], arrays[name][1], request.heads_inner)
        if name in shapes
        else kind.empty(arrays[name][2], sum_dtype(arrays["q"][1]))
        for name in wanted
    }
    call.backward(
        describe_all(kind, request.function, inputs),
        describe_all(kind, request.function, gradients),
        kind.executor(),
    )
    return gradients


def run(request: Request, return_lse: bool = False, return_state: bool = False) -> Any:
    """The output alone, or a tuple of it and whichever of the others were asked for."""
    want_lse = flag(request.function, "return_lse", return_lse)
    want_state = flag(request.function, "return_state", return_state)
    if isinstance(request.arrays["q"], np.ndarray):
        from regard import _arrays

        out, lse, state = forward(_arrays, request, want_lse, want_state)
    else:
        from regard._ops import attention

        out, lse, state = attention.run(request, want_lse, want_state)
    if want_lse:
        return (out, lse, state) if want_state else (out, lse)
    return (out, state) if want_state else out
