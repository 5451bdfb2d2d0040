"""`regard::rope`. It is linear in x, and its backward is itself rotating the other way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard._library import rotate
from regard._torch import gpu
from regard._torch.calls import is_functional, needs_operator, refuse_gradient
from regard._torch.functions import Mapped, kept


@torch.library.custom_op("regard::rope", mutates_args=())
def operator(
    x: Tensor,
    positions: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    base: float,
    interleaved: bool,
    dims: int | None,
    inverse: bool,
) -> Tensor:
    out: Tensor = rotate(gpu.kind_for(x), x, positions, cos, sin, base, interleaved, dims, inverse)
    return out


@operator.register_fake
def _(x: Tensor, *_arguments: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.scalars = inputs[4:]


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    *scalars, inverse = ctx.scalars
    arguments = d_out, *ctx.saved_tensors, *scalars, not inverse
    return _Rope.call(*arguments)[0] if is_functional() else operator(*arguments), *[None] * 7


operator.register_autograd(_differentiate, setup_context=_save)


class _Rope(Mapped):
    """For torch.func and forward mode."""

    @staticmethod
    def forward(x: Tensor, *constants: Any) -> tuple[Tensor]:
        return (operator(x, *constants),)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None) -> Any:
        _, *constants, inverse = kept(ctx)
        d_x = None if d_out is None else _Rope.call(d_out, *constants, not inverse)[0]
        return d_x, *[None] * 7

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: Tensor | None) -> Any:
        if any(x is not None for x in others):
            raise NotImplementedError("rope: only x may have a tangent")
        return _Rope.call(tangent, *kept(ctx)[1:])


def run(x: Tensor, positions: Tensor, cos: Tensor | None, sin: Tensor | None, *scalars: Any) -> Any:
    for name, tensor in (("positions", positions), ("cos", cos), ("sin", sin)):
        refuse_gradient("rope", name, tensor)
    if is_functional():
        return _Rope.call(x, positions, cos, sin, *scalars)[0]
    if needs_operator("rope", (x, positions, cos, sin)):
        return operator(x, positions, cos, sin, *scalars)
    return rotate(gpu.kind_for(x), x, positions, cos, sin, *scalars)
