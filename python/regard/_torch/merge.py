"""`regard::merge` and its backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard import _core
from regard._library import describe_parts, merge_into_new
from regard._torch import gpu
from regard._torch import tensors as _tensors
from regard._torch.calls import needs_operator, refuse_gradient, second_derivative_refusal


@torch.library.custom_op("regard::merge", mutates_args=())
def operator(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return merge_into_new(gpu.kind_for(outputs[0]), outputs, lses)


def _empty_like(parts: Sequence[Tensor]) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in parts]


@torch.library.custom_op("regard::merge_backward", mutates_args=())
def backward_operator(
    outputs: list[Tensor], lses: list[Tensor], d_out: Tensor, d_lse: Tensor
) -> list[Tensor]:
    """The outputs' gradients, and then the log-sum-exps'."""
    d_outputs, d_lses = _empty_like(outputs), _empty_like(lses)
    lists = (outputs, lses, [d_out, d_lse], d_outputs, d_lses)
    described = [describe_parts(_tensors, "parts", parts) for parts in lists]
    _core.merge_backward(described, _tensors.executor())
    return d_outputs + d_lses


@operator.register_fake
def _(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(_empty_like([outputs[0], lses[0]]))


@backward_operator.register_fake
def _(outputs: list[Tensor], lses: list[Tensor], _d_out: Tensor, _d_lse: Tensor) -> list[Tensor]:
    return _empty_like([*outputs, *lses])


def _save(ctx: Any, inputs: Sequence[list[Tensor]], output: object) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    saved = list(ctx.saved_tensors)
    count = len(saved) // 2
    needs_operator("merge", (d_out, d_lse))  # It refuses tangents.
    gradients = backward_operator(saved[:count], saved[count:], d_out, d_lse)
    return gradients[:count], gradients[count:]


operator.register_autograd(_differentiate, setup_context=_save)
backward_operator.register_autograd(second_derivative_refusal("merge"))


def run(outputs: list[Tensor], lses: list[Tensor]) -> Any:
    if gpu.holds(outputs[0]):
        for part in (*outputs, *lses):
            refuse_gradient("merge", "a part", part, "a constant on a GPU")
    if needs_operator("merge", [*outputs, *lses]):
        return operator(outputs, lses)
    return merge_into_new(gpu.kind_for(outputs[0]), outputs, lses)
