"""`regard::attention` and its backward: dense, packed and additive attention alike."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from regard import _request, _tensors
from regard._ops import (
    call_counts,
    direct,
    needs_operator,
    refuse_gradient,
    refuse_gradients,
    refuse_second_derivative,
)
from regard._request import DIFFERENTIABLE, Request, allocate

_request.direct = direct

# An operator takes a Request as these arguments, in this order. The seed is a tensor, so that a
# compiled graph draws a new one on each run.
_ARRAYS = (
    *DIFFERENTIABLE,
    "q_offsets",
    "k_offsets",
    "query_offset",
    "key_lengths",
    "mask",
    "blocks",
    "alibi_slopes",
    "seed",
)
_SCALARS = {
    "scale": "float",
    "softcap": "float",
    "dropout": "float",
    "tolerance": "float",
    "causal": "bool",
    "left": "SymInt",
    "right": "SymInt",
    "query_offset": "SymInt",
}
_SCHEMA = ", ".join(
    [
        *(f"Tensor? {name}" for name in _ARRAYS),
        *(f"{kind}? scalar_{name}" for name, kind in _SCALARS.items()),
        "str function, bool heads_inner",
    ]
)
_SIGN = 2**63


def _draw_seed() -> Tensor:
    return torch.randint(-_SIGN // 2, _SIGN // 2, (), device="cpu")


def to_arguments(request: Request) -> list[Any]:
    arrays = dict(request.arrays)
    if "seed" in request.scalars:
        arrays["seed"] = torch.tensor(request.scalars["seed"] - _SIGN, device="cpu")
    elif request.scalars.get("dropout"):
        arrays["seed"] = _draw_seed()
    scalars = [request.scalars.get(name) for name in _SCALARS]
    return [
        *(arrays.get(name) for name in _ARRAYS),
        *scalars,
        request.function,
        request.heads_inner,
    ]


def _to_request(arguments: Sequence[Any]) -> Request:
    *values, function, heads_inner = arguments
    arrays = {name: x for name, x in zip(_ARRAYS, values, strict=False) if x is not None}
    scalars = {
        name: x for name, x in zip(_SCALARS, values[len(_ARRAYS) :], strict=True) if x is not None
    }
    if "seed" in arrays:
        scalars["seed"] = int(arrays.pop("seed")) + _SIGN
    return Request(function, arrays, scalars, heads_inner)


def _run_kernel(request: Request, want_lse: bool, want_state: bool) -> tuple[Any, Any, Any]:
    results = _request.forward(_tensors, request, want_lse, want_state)
    call_counts["regard"] += 1
    return results


@torch.library.custom_op(
    "regard::attention", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
def operator(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _run_kernel(_to_request(arguments), True, True)


def _run_backward(
    out: Tensor,
    state: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    wanted: list[bool],
    *arguments: Any,
) -> tuple[Tensor, ...]:
    inputs = {"out": out, "state": state, "d_out": d_out, "d_lse": d_lse}
    names = [name for name, want in zip(DIFFERENTIABLE, wanted, strict=True) if want]
    gradients = _request.backward(_tensors, _to_request(arguments), inputs, names)
    return tuple(
        gradients[name] if name in gradients else out.new_empty(0) for name in DIFFERENTIABLE
    )


backward_operator = torch.library.custom_op(
    "regard::attention_backward",
    _run_backward,
    mutates_args=(),
    schema=f"(Tensor out, Tensor state, Tensor d_out, Tensor? d_lse, bool[] wanted, {_SCHEMA})"
    f" -> ({', '.join(['Tensor'] * len(DIFFERENTIABLE))})",
)


def _fake(like: Tensor, shape: Sequence[int], dtype: torch.dtype, heads_inner: bool = False) -> Any:
    return allocate(lambda size, kind: like.new_empty(size, dtype=kind), shape, dtype, heads_inner)


def _broadcast_shape(x: Tensor, arguments: Sequence[Any]) -> tuple[int, ...]:
    """The shape of q, k or v with its leading axes broadcast."""
    inputs = arguments[:3]
    if arguments[_ARRAYS.index("q_offsets")] is not None or all(y.dim() == 2 for y in inputs):
        return tuple(x.shape)
    batch = torch.broadcast_shapes(*(y.shape[:-3] for y in inputs))  # type: ignore[no-untyped-call]
    return (*batch, x.shape[-3] if x.dim() > 2 else 1, *x.shape[-2:])


def _sum_dtype(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


@operator.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, _, v = arguments[:3]
    rows = _broadcast_shape(q, arguments)[:-1]
    out = _fake(q, (*rows, v.shape[-1]), q.dtype, arguments[-1])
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
            return _fake(out, _broadcast_shape(x, arguments), x.dtype, arguments[-1])
        return _fake(out, x.shape, _sum_dtype(out))

    return tuple(
        gradient(index, arguments[index]) if want else out.new_empty(0)
        for index, want in enumerate(wanted)
    )


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[0], output[2], *inputs[: len(_ARRAYS)])
    ctx.scalars = inputs[len(_ARRAYS) :]


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, d_state: Tensor | None
) -> tuple[Tensor | None, ...]:
    out, state, *arrays = ctx.saved_tensors
    if d_state is not None:
        # The state's maximum counts as a constant, so its sum changes as the log-sum-exp does.
        through_sum = d_state[..., 1] * state[..., 1]
        d_lse = through_sum if d_lse is None else d_lse + through_sum
    wanted = list(ctx.needs_input_grad[: len(DIFFERENTIABLE)])
    d_out = torch.zeros_like(out) if d_out is None else d_out
    given = [x for x in (d_out, d_lse) if x is not None]
    seen = needs_operator("attention", (out, *given)) or any(map(is_legacy_batchedtensor, given))
    call = backward_operator if seen else _run_backward
    gradients = call(out, state, d_out, d_lse, wanted, *arrays, *ctx.scalars)
    fitted = [
        _tensors.fit(gradient, x) if want else None
        for gradient, x, want in zip(gradients, arrays, wanted, strict=False)
    ]
    return *fitted, *[None] * (len(arrays) + len(ctx.scalars) - len(fitted))


operator.register_autograd(_differentiate, setup_context=_save)
backward_operator.register_autograd(refuse_second_derivative)


def _eager_function(want_lse: bool) -> Any:
    """The operator for when only autograd has to see the call. It has half the overhead."""

    class RegardAttention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None, Tensor]:
            results = _run_kernel(_to_request(arguments), want_lse, True)
            _save(ctx, arguments, results)
            return results

        backward = staticmethod(_differentiate)

    return RegardAttention.apply


_EAGER = {want_lse: _eager_function(want_lse) for want_lse in (False, True)}


def prepare_constant_call(request: Request) -> None:
    """Autocast and PyTorch's random numbers, for a call that has no gradients."""
    refuse_gradients(request.function, request.arrays)
    request.arrays["q"] = _tensors.autocast(request.arrays["q"])
    if request.scalars.get("dropout") and "seed" not in request.scalars:
        request.scalars["seed"] = int(_draw_seed()) + _SIGN


def run(request: Request, want_lse: bool, want_state: bool) -> tuple[Any, Any, Any]:
    """`_request.forward` for tensors, with autocast, autograd and PyTorch's random numbers."""
    arrays = request.arrays
    if torch.is_autocast_enabled("cpu"):
        arrays.update({name: _tensors.autocast(arrays[name]) for name in "qkv"})
    refuse_gradient(request.function, "alibi_slopes", arrays.get("alibi_slopes"))
    if request.scalars.get("tolerance"):
        expected = "none with a tolerance: call it under torch.no_grad()"
        for name, array in arrays.items():
            refuse_gradient(request.function, name, array, expected, ValueError)
    if not (request.scalars.get("dropout") or needs_operator(request.function, arrays.values())):
        return _run_kernel(request, want_lse, want_state)
    if not needs_operator(request.function, arrays.values(), for_gradients=False):
        call = _EAGER[want_lse]
    elif request.report is not None and request.scalars.get("tolerance"):
        raise ValueError(f"{request.function}: a report cannot be traced or compiled")
    else:
        call = operator
    out, lse, state = call(*to_arguments(request))
    return out, lse, state
