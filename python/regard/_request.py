"""One call of attention, on its way from a public function or an adapter to the library."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regard import _arrays, _core
from regard._block_mask import BlockMask
from regard._kinds import Kind, kind_of, sum_dtype
from regard._scalars import flag, integer, number, refuse_type, window_sides
from regard._skipping import SkipReport, reporting

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", "w")

direct: Any = None
"""The module `regard._ops.direct`, once a call on tensors has made importing torch free."""


@dataclass(slots=True)
class Request:
    """Arguments by name. What the caller left out is absent."""

    function: str
    arrays: dict[str, Any]
    scalars: dict[str, Any]
    heads_inner: bool = False
    """Whether outputs are laid out as (..., L, H, D), under their usual shapes."""
    report: SkipReport | None = None


def make_request(
    function: str,
    inputs: dict[str, Any],
    required: dict[str, Any],
    **options: Any,
) -> Request:
    """Sorts arguments into scalars and arrays. `inputs` are arrays of one kind, and `required` and
    the options that are arrays are made that kind."""
    kind = kind_of(function, inputs)
    arrays = dict(inputs)
    scalars: dict[str, Any] = {}
    report = options.pop("report", None)
    for name, value in required.items():
        if value is None:
            refuse_type(function, name, value, "an array")
        arrays[name] = kind.adopt(function, name, value)
    for name, value in options.items():
        if value is None or (value is False and name == "causal"):
            continue
        if name == "causal":
            scalars[name] = flag(function, name, value)
        elif name in ("scale", "softcap", "dropout", "tolerance"):
            scalars[name] = number(function, name, value)
        elif name == "seed":
            scalars[name] = integer(function, name, value, 0, 2**64 - 1)
        elif name == "blocks":
            if not isinstance(value, BlockMask):
                refuse_type(function, name, value, "a BlockMask")
            arrays[name] = value._words_like(tensor=kind is not _arrays)
        elif isinstance(value, BlockMask):
            refuse_type(function, name, value, "an array: give a BlockMask as blocks=")
        elif name == "window":
            scalars.update(window_sides(function, value))
        elif name == "query_offset" and isinstance(value, (int, np.integer)):
            scalars[name] = integer(function, name, value)
        else:
            arrays[name] = kind.adopt(function, name, value)
    if report is not None and not isinstance(report, SkipReport):
        refuse_type(function, "report", report, "a SkipReport")
    return Request(function, arrays, scalars, report=report)


def allocate(empty: Any, shape: Sequence[int], dtype: Any, heads_inner: bool) -> Any:
    if not heads_inner or len(shape) < 3:
        return empty(shape, dtype)
    return empty((*shape[:-3], shape[-2], shape[-3], shape[-1]), dtype).swapaxes(-2, -3)


def make_outputs(
    kind: Kind, request: Request, shape: Sequence[int], dtype: int, want_lse: bool, want_state: bool
) -> dict[str, Any]:
    return {
        "out": allocate(kind.empty, shape, dtype, request.heads_inner),
        "lse": kind.empty(shape[:-1], sum_dtype(dtype)) if want_lse else None,
        "state": kind.empty((*shape[:-1], 2), sum_dtype(dtype)) if want_state else None,
    }


def forward(kind: Kind, request: Request, want_lse: bool, want_state: bool) -> tuple[Any, Any, Any]:
    """Runs the kernel. Returns the output, and the log-sum-exp and the state or None for each."""
    function = request.function
    if request.report is not None:
        with reporting(request.scalars, request.report) as scalars:
            return forward(
                kind, replace(request, scalars=scalars, report=None), want_lse, want_state
            )
    arrays = _core.Views(kind.describe, function, request.arrays)
    call = _core.Call(function, arrays, request.scalars)
    outputs = make_outputs(kind, request, call.out_shape, arrays.dtype("q"), want_lse, want_state)
    call.forward(_core.Views(kind.describe, function, outputs), kind.executor())
    return outputs["out"], outputs["lse"], outputs["state"]


def backward(
    kind: Kind, request: Request, inputs: dict[str, Any], wanted: Sequence[str]
) -> dict[str, Any]:
    """Runs the backward kernel on `inputs`: out, state, d_out and perhaps d_lse.

    The gradients are as the library gives them, which `kind.fit` makes like their inputs.
    """
    arrays = _core.Views(kind.describe, request.function, request.arrays)
    call = _core.Call(request.function, arrays, request.scalars)
    shapes = dict(zip("qkv", call.gradient_shapes, strict=True))
    gradients = {
        name: allocate(kind.empty, shapes[name], arrays.dtype(name), request.heads_inner)
        if name in shapes
        else kind.empty(request.arrays[name].shape, sum_dtype(arrays.dtype("q")))
        for name in wanted
    }
    call.backward(
        _core.Views(kind.describe, request.function, inputs),
        _core.Views(kind.describe, request.function, gradients),
        kind.executor(),
    )
    return gradients


def results_asked_for(out: Any, lse: Any, state: Any, want_lse: bool, want_state: bool) -> Any:
    """The output alone, or a tuple of it and whichever of the others were asked for."""
    if want_lse:
        return (out, lse, state) if want_state else (out, lse)
    return (out, state) if want_state else out


def run(request: Request, return_lse: bool = False, return_state: bool = False) -> Any:
    want_lse = return_lse is not False and flag(request.function, "return_lse", return_lse)
    want_state = return_state is not False and flag(request.function, "return_state", return_state)
    if isinstance(request.arrays["q"], np.ndarray):
        out, lse, state = forward(_arrays, request, want_lse, want_state)
    else:
        import regard._ops.attention

        out, lse, state = regard._ops.attention.run(request, want_lse, want_state)
    return results_asked_for(out, lse, state, want_lse, want_state)
