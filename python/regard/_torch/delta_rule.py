"""`regard::gated_delta_rule` and its backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard._library import DELTA_INPUTS, delta_backward, delta_forward
from regard._torch import tensors
from regard._torch.calls import call_counts, needs_operator, second_derivative_refusal

_ARRAYS = (*DELTA_INPUTS, "offsets")
_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? offsets, "
    "float? scale, bool normalize"
)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = delta_forward(tensors, dict(zip(_ARRAYS, arguments, strict=False)), *arguments[-2:])
    call_counts["regard"] += 1
    return results


operator = torch.library.custom_op(
    "regard::gated_delta_rule", _forward, mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor)"
)


@torch.library.custom_op(
    "regard::gated_delta_rule_backward",
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor? d_final_state, {_SCHEMA})"
    f" -> ({', '.join(['Tensor'] * len(DELTA_INPUTS))})",
)
def backward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    arrays = dict(zip(("d_out", "d_final_state", *_ARRAYS), arguments, strict=False))
    gradients = delta_backward(tensors, arrays, *arguments[-2:])
    return tuple(gradients.get(name, arrays["q"].new_empty(0)) for name in DELTA_INPUTS)


@operator.register_fake
def _(q: Tensor, _k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    offsets = rest[3]
    states = q.shape[0] if offsets is None else offsets.shape[0] - 1
    dtype = torch.promote_types(q.dtype, torch.float32)
    return v.new_empty(v.shape), q.new_empty(
        (states, v.shape[2], q.shape[3], v.shape[3]), dtype=dtype
    )


@backward_operator.register_fake
def _(_d_out: Tensor, _d_state: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    inputs = arguments[: len(DELTA_INPUTS)]
    return tuple(inputs[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def _save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:-2])
    ctx.scalars = inputs[-2:]


def _differentiate(ctx: Any, d_out: Tensor | None, d_state: Tensor | None) -> Any:
    arrays = ctx.saved_tensors
    d_out = torch.zeros_like(arrays[2]) if d_out is None else d_out
    needs_operator("gated_delta_rule", (d_out, d_state))  # It refuses tangents.
    gradients = backward_operator(d_out, d_state, *arrays, *ctx.scalars)
    return tuple(gradients[at] if need else None for at, need in enumerate(ctx.needs_input_grad))


operator.register_autograd(_differentiate, setup_context=_save)
backward_operator.register_autograd(second_derivative_refusal("gated_delta_rule"))


def run(arrays: dict[str, Tensor], scale: float | None, normalize: bool) -> Any:
    if torch.is_autocast_enabled("cpu"):
        arrays.update({name: tensors.autocast(arrays[name]) for name in "qkv"})
    call = operator if needs_operator("gated_delta_rule", arrays.values()) else _forward
    return call(*[arrays.get(name) for name in _ARRAYS], scale, normalize)
