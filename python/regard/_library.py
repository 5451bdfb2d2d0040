"""The library's functions on arrays of either kind. They allocate what they return."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from regard import _core
from regard._kinds import Kind, sum_dtype
from regard._skipping import SkipReport, reporting


@dataclass(slots=True)
class Request:
    """Arguments by name. What the caller left out is absent."""

    function: str
    arrays: dict[str, Any]
    scalars: dict[str, Any]
    heads_inner: bool = False
    """Whether outputs are laid out as (..., L, H, D), under their usual shapes."""
    report: SkipReport | None = None
    want_lse: bool = False
    want_state: bool = False
    program: _core.Program | None = None


def allocate(empty: Any, shape: Sequence[int], dtype: Any, heads_inner: bool) -> Any:
    if not heads_inner or len(shape) < 3:
        return empty(shape, dtype)
    return empty((*shape[:-3], shape[-2], shape[-3], shape[-1]), dtype).swapaxes(-2, -3)


def make_outputs(kind: Kind, request: Request, shape: Sequence[int], dtype: int) -> dict[str, Any]:
    return {
        "out": allocate(kind.empty, shape, dtype, request.heads_inner),
        "lse": kind.empty(shape[:-1], sum_dtype(dtype)) if request.want_lse else None,
        "state": kind.empty((*shape[:-1], 2), sum_dtype(dtype)) if request.want_state else None,
    }


def forward(kind: Kind, request: Request) -> tuple[Any, Any, Any]:
    """Runs the kernel. Returns the output, and the log-sum-exp and the state or None for each."""
    function = request.function
    if request.report is not None:
        with reporting(request.scalars, request.report) as scalars:
            return forward(kind, replace(request, scalars=scalars, report=None))
    arrays = _core.Views(kind.describe, function, request.arrays)
    call = _core.Call(function, arrays, request.scalars, request.program)
    outputs = make_outputs(kind, request, call.out_shape, arrays.dtype("q"))
    call.forward(_core.Views(kind.describe, function, outputs), kind.executor())
    return outputs["out"], outputs["lse"], outputs["state"]


def _direction(kind: Kind, request: Request, tangents: dict[str, Any]) -> _core.Call:
    offsets = {name: request.arrays.get(name) for name in ("q_offsets", "k_offsets")}
    arrays = _core.Views(kind.describe, request.function, tangents | offsets)
    return _core.Call(request.function, arrays, {})


def tangent(
    kind: Kind, request: Request, inputs: dict[str, Any], tangents: dict[str, Any]
) -> tuple[Any, Any]:
    """The tangents of the output and the log-sum-exp, from those of q, k, v and any options.

    `inputs` are out and state.
    """
    function = request.function
    arrays = _core.Views(kind.describe, function, request.arrays)
    call = _core.Call(function, arrays, request.scalars)
    outputs = make_outputs(kind, replace(request, want_lse=True), call.out_shape, arrays.dtype("q"))
    call.tangent(
        _direction(kind, request, tangents),
        _core.Views(kind.describe, function, inputs),
        _core.Views(kind.describe, function, outputs),
        kind.executor(),
    )
    return outputs["out"], outputs["lse"]


def backward(
    kind: Kind,
    request: Request,
    inputs: dict[str, Any],
    wanted: Sequence[str],
    tangents: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Runs the backward kernel on `inputs`: out, state, d_out and perhaps d_lse.

    The gradients are as the library gives them, which `kind.fit` makes like their inputs.
    With `tangents` it gives the gradients' tangents, and `inputs` also has what `tangent` gave, as
    out_tangent and lse_tangent.
    """
    arrays = _core.Views(kind.describe, request.function, request.arrays)
    call = _core.Call(request.function, arrays, request.scalars, request.program)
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
        None if tangents is None else _direction(kind, request, tangents),
    )
    return gradients


def named_parts(name: str, parts: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}[{index}]": part for index, part in enumerate(parts)}


def describe_parts(kind: Kind, name: str, parts: Sequence[Any]) -> list[Any]:
    return [kind.describe("merge", each, part) for each, part in named_parts(name, parts).items()]


def merge_into_new(kind: Kind, outputs: Sequence[Any], lses: Sequence[Any]) -> tuple[Any, Any]:
    parts, sums = describe_parts(kind, "outputs", outputs), describe_parts(kind, "lses", lses)
    out, lse = kind.empty(parts[0][2], parts[0][1]), kind.empty(sums[0][2], sums[0][1])
    _core.merge([parts, sums, describe_parts(kind, "results", [out, lse])], kind.executor())
    return out, lse


def rotate(
    kind: Kind,
    x: Any,
    positions: Any,
    cos: Any,
    sin: Any,
    base: float,
    interleaved: bool,
    dims: int | None,
    inverse: bool,
) -> Any:
    out = kind.empty(x.shape, kind.describe("rope", "x", x)[1])
    given = {"x": x, "positions": positions, "cos": cos, "sin": sin, "out": out}
    arrays = _core.Views(kind.describe, "rope", given)
    _core.rope(arrays, base, interleaved, dims, inverse, kind.executor())
    return out


DELTA_INPUTS = ("q", "k", "v", "g", "beta", "initial_state")


def _delta_call(
    kind: Kind, arrays: dict[str, Any], scale: float | None, normalize: bool
) -> tuple[_core.DeltaCall, _core.Views]:
    views = _core.Views(kind.describe, "gated_delta_rule", arrays)
    return _core.DeltaCall(views, scale, normalize), views


def delta_forward(
    kind: Kind, arrays: dict[str, Any], scale: float | None, normalize: bool
) -> tuple[Any, Any]:
    call, views = _delta_call(kind, arrays, scale, normalize)
    dtype = views.dtype("q")
    out = kind.empty(arrays["v"].shape, dtype)
    state = kind.empty(call.state_shape, sum_dtype(dtype))
    outputs = _core.Views(kind.describe, "gated_delta_rule", {"out": out, "final_state": state})
    call.forward(outputs, kind.executor())
    return out, state


def delta_backward(
    kind: Kind, arrays: dict[str, Any], scale: float | None, normalize: bool
) -> dict[str, Any]:
    """The gradients of the DELTA_INPUTS that are given. `arrays` also has the upstream ones."""
    call, views = _delta_call(kind, arrays, scale, normalize)
    gradients = {
        name: kind.empty(arrays[name].shape, views.dtype(name))
        for name in DELTA_INPUTS
        if arrays[name] is not None
    }
    call.backward(views, _core.Views(kind.describe, "gated_delta_rule", gradients), kind.executor())
    return gradients
