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
    call = _core.Call(function, arrays, request.scalars)
    outputs = make_outputs(kind, request, call.out_shape, arrays.dtype("q"))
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
