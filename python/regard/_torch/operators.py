"""`regard::attention` and its derivatives: dense, packed and additive attention alike."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard import _library
from regard._library import Request, allocate
from regard._options import DIFFERENTIABLE
from regard._torch import gpu
from regard._torch.arguments import ARRAYS, PLACE, SCHEMA, to_request
from regard._torch.calls import call_counts


def run_kernel(request: Request) -> tuple[Any, Any, Any]:
    results = _library.forward(gpu.place(request), request)
    call_counts["regard"] += 1
    return results


@torch.library.custom_op(
    "regard::attention", mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
def operator(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return run_kernel(to_request(arguments, True, True))


def _gradients(
    inputs: dict[str, Any],
    wanted: list[bool],
    arguments: Sequence[Any],
    tangents: Sequence[Tensor | None] | None = None,
) -> tuple[Tensor, ...]:
    names = list(itertools.compress(DIFFERENTIABLE, wanted))
    request = to_request(arguments)
    direction = None if tangents is None else _direction(request, tangents)
    gradients = _library.backward(gpu.place(request), request, inputs, names, direction)
    return tuple(
        gradients[name] if name in gradients else inputs["out"].new_empty(0)
        for name in DIFFERENTIABLE
    )


def run_backward(
    out: Tensor,
    state: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: list[bool],
    *arguments: Any,
) -> tuple[Tensor, ...]:
    if gpu.holds(d_out) and d_out.stride(-1) != 1:  # As the gradient of a sum has.
        d_out = d_out.contiguous()
    inputs = {"out": out, "state": state, "d_out": d_out, "d_lse": d_lse}
    return _gradients(inputs, wanted, arguments)


_RESULTS = "Tensor out, Tensor state"
_UPSTREAM = "Tensor d_out, Tensor? d_lse, bool[] wanted"
_TANGENTS = ", ".join(f"Tensor? {name}_tangent" for name in DIFFERENTIABLE)
_GRADIENTS = ", ".join(["Tensor"] * len(DIFFERENTIABLE))

backward_operator = torch.library.custom_op(
    "regard::attention_backward",
    run_backward,
    mutates_args=(),
    schema=f"({_RESULTS}, {_UPSTREAM}, {SCHEMA}) -> ({_GRADIENTS})",
)


def _direction(request: Request, tangents: Sequence[Tensor | None]) -> dict[str, Tensor]:
    if gpu.holds(request.arrays["q"]) or "w" in request.arrays:
        raise NotImplementedError(
            f"{request.function}: on a GPU and with additive scores there are only first "
            "derivatives, in reverse mode"
        )
    given = {
        name: x
        for name, x in zip(DIFFERENTIABLE, tangents, strict=True)
        if x is not None and not x._is_zerotensor()  # Such a tensor has no memory.
    }
    for name in "qkv":
        x = request.arrays[name]
        given[name] = given[name].to(x.dtype) if name in given else x.new_zeros(()).expand(x.shape)
    return given


@torch.library.custom_op(
    "regard::attention_tangent",
    mutates_args=(),
    schema=f"({_RESULTS}, {_TANGENTS}, {SCHEMA}) -> (Tensor, Tensor)",
)
def tangent_operator(out: Tensor, state: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    request = to_request(rest[len(DIFFERENTIABLE) :])
    direction = _direction(request, rest[: len(DIFFERENTIABLE)])
    return _library.tangent(gpu.place(request), request, {"out": out, "state": state}, direction)


@torch.library.custom_op(
    "regard::attention_curvature",
    mutates_args=(),
    schema=f"(Tensor out_tangent, Tensor lse_tangent, {_RESULTS}, {_UPSTREAM}, {_TANGENTS}, "
    f"{SCHEMA}) -> ({_GRADIENTS})",
)
def curvature_operator(*given: Any) -> tuple[Tensor, ...]:
    names = ("out_tangent", "lse_tangent", "out", "state", "d_out", "d_lse")
    wanted, *rest = given[len(names) :]
    inputs = dict(zip(names, given, strict=False))
    return _gradients(inputs, wanted, rest[len(DIFFERENTIABLE) :], rest[: len(DIFFERENTIABLE)])


def _fake(like: Tensor, shape: Sequence[int], dtype: torch.dtype, heads_inner: bool = False) -> Any:
    return allocate(lambda size, kind: like.new_empty(size, dtype=kind), shape, dtype, heads_inner)


def _broadcast_shape(x: Tensor, arguments: Sequence[Any]) -> tuple[int, ...]:
    """The shape of q, k or v with its leading axes broadcast."""
    inputs = arguments[:3]
    if arguments[ARRAYS["q_offsets"]] is not None or all(y.dim() == 2 for y in inputs):
        return tuple(x.shape)
    batch = torch.broadcast_shapes(*(y.shape[:-3] for y in inputs))  # type: ignore[no-untyped-call]
    return (*batch, x.shape[-3] if x.dim() > 2 else 1, *x.shape[-2:])


def _sum_dtype(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


@operator.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, _, v = arguments[:3]
    rows = _broadcast_shape(q, arguments)[:-1]
    out = _fake(q, (*rows, v.shape[-1]), q.dtype, arguments[PLACE["heads_inner"]])
    return out, _fake(q, rows, _sum_dtype(q)), _fake(q, (*rows, 2), _sum_dtype(q))


@backward_operator.register_fake
def _(
    out: Tensor,
    _state: Tensor,
    _d_out: Tensor,
    _d_lse: Tensor | None,
    wanted: list[bool],
    *arguments: Any,
) -> tuple[Tensor, ...]:
    def gradient(index: int, x: Tensor) -> Any:
        if index < 3:
            return _fake(
                out, _broadcast_shape(x, arguments), x.dtype, arguments[PLACE["heads_inner"]]
            )
        return _fake(out, x.shape, _sum_dtype(out))

    return tuple(
        gradient(ARRAYS[name], arguments[ARRAYS[name]]) if want else out.new_empty(0)
        for name, want in itertools.zip_longest(DIFFERENTIABLE, wanted)
    )
