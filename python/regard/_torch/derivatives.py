"""Attention's first and second derivatives, in both modes, from four kernels.

With J the Jacobian of the output and the log-sum-exp, and H the Hessian of their product with an
upstream gradient d, they give the results, Jᵀ·d, J·t and H·t. The same kernels give their
derivatives. `out` and `state` only save the kernels work, so they are passed as constants.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from regard._torch import operators
from regard._torch.arguments import VARIABLES
from regard._torch.calls import is_functional, needs_operator
from regard._torch.functions import Mapped, is_vectorised, keep, kept
from regard._torch.tensors import fit

Variables = Sequence[Tensor | None]
"""A gradient or a tangent for each of VARIABLES."""

_COUNT = len(VARIABLES)


def _refuse_order(ctx: Any, *_: Any) -> NoReturn:
    raise NotImplementedError(
        "Regard has no third derivatives, and no forward mode over forward mode. For those, use "
        "PyTorch's attention under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
    )


def _chosen(entries: Sequence[Any]) -> list[Any]:
    """Those of the variables, from a list that follows the arguments, and may end early."""
    return [entries[at] if at < len(entries) else None for at in VARIABLES]


def _placed(variables: Variables, count: int) -> list[Tensor | None]:
    by_place = dict(zip(VARIABLES, variables, strict=True))
    return [by_place.get(at) for at in range(count)]


def _bits(wanted: Sequence[Any]) -> int:
    return sum(1 << at for at, want in enumerate(wanted) if want)


def _flags(bits: int) -> list[bool]:
    return [bool(bits >> at & 1) for at in range(_COUNT)]


def _fitted(gradients: Sequence[Tensor], bits: int, arguments: Sequence[Any]) -> Any:
    return tuple(
        fit(gradient, arguments[at]) if want else None
        for gradient, at, want in zip(gradients, VARIABLES, _flags(bits), strict=True)
    )


def _any(variables: Variables) -> bool:
    return any(x is not None for x in variables)


def _constant(x: Tensor) -> Tensor:
    return x if is_vectorised(x) else x.detach()  # A vectorised tensor has no `detach`.


class Point(NamedTuple):
    """A forward call, at which derivatives are taken."""

    out: Tensor
    state: Tensor
    arguments: Sequence[Any]

    def gradients(self, d_out: Tensor | None, d_lse: Tensor | None, wanted: int) -> Variables:
        if not (wanted and _any((d_out, d_lse))):
            return [None] * _COUNT
        d_out = torch.zeros_like(self.out) if d_out is None else d_out
        if is_functional() or (torch.is_grad_enabled() and not torch.compiler.is_compiling()):
            result: Variables = _Backward.call(
                *self._constants(), d_out, d_lse, wanted, *self.arguments
            )
        else:
            given = self.out, d_out, d_lse
            seen = needs_operator("attention", given) or any(map(is_vectorised, given))
            call = operators.backward_operator if seen else operators.run_backward
            gradients = call(*self[:2], d_out, d_lse, _flags(wanted), *self.arguments)
            result = _fitted(gradients, wanted, self.arguments)
        return result

    def tangents(self, direction: Variables) -> tuple[Tensor, Tensor]:
        out, lse = _Tangent.call(*self._constants(), *direction, *self.arguments)
        return out, lse

    def curvature(
        self,
        d_out: Tensor | None,
        d_lse: Tensor | None,
        wanted: int,
        direction: Variables,
        tangents: tuple[Tensor, Tensor] | None = None,
    ) -> Variables:
        """`tangents` are those along `direction`, if they are at hand."""
        if not (wanted and _any(direction) and _any((d_out, d_lse))):
            return [None] * _COUNT
        d_out = torch.zeros_like(self.out) if d_out is None else d_out
        helpers = map(_constant, (*(tangents or self.tangents(direction)), *self[:2]))
        upstream, arguments = (map(_beyond, each) for each in ((d_out, d_lse), self.arguments))
        result: Variables = _Curvature.call(*helpers, *upstream, wanted, *direction, *arguments)
        return result

    def _constants(self) -> tuple[Tensor, Tensor]:
        return self.out.detach(), self.state.detach()


class _Beyond(Mapped):
    """Stands where a derivative is missing. Autograd comes to it only if that one is needed."""

    @staticmethod
    def forward(x: Tensor) -> tuple[Tensor]:
        return (_constant(x),)

    backward = jvp = staticmethod(_refuse_order)


def _beyond(x: Any) -> Any:
    recorded = isinstance(x, Tensor) and x.is_floating_point() and torch.is_grad_enabled()
    return _Beyond.call(x)[0] if recorded else x


class _Curvature(Mapped):
    @staticmethod
    def forward(*inputs: Any) -> Any:
        wanted = inputs[6]
        gradients = operators.curvature_operator(*inputs[:6], _flags(wanted), *inputs[7:])
        return _fitted(gradients, wanted, inputs[7 + _COUNT :])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        _, _, out, state, d_out, d_lse, _, *rest = kept(ctx)
        wanted = _bits(ctx.needs_input_grad[7 : 7 + _COUNT])
        by_direction = Point(out, state, rest[_COUNT:]).curvature(d_out, d_lse, wanted, upstream)
        return *[None] * 7, *by_direction, *[None] * len(rest[_COUNT:])

    jvp = staticmethod(_refuse_order)


class _Tangent(Mapped):
    @staticmethod
    def forward(*inputs: Any) -> Any:
        return operators.tangent_operator(*inputs)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        out, state, *rest = kept(ctx)
        point, needs = Point(out, state, rest[_COUNT:]), ctx.needs_input_grad[2:]
        by_direction = point.gradients(d_out, d_lse, _bits(needs[:_COUNT]))
        by_point = point.curvature(d_out, d_lse, _bits(_chosen(needs[_COUNT:])), rest[:_COUNT])
        return None, None, *by_direction, *_placed(by_point, len(point.arguments))

    jvp = staticmethod(_refuse_order)


class _Backward(Mapped):
    @staticmethod
    def forward(*inputs: Any) -> Any:
        wanted, *arguments = inputs[4:]
        gradients = operators.backward_operator(*inputs[:4], _flags(wanted), *arguments)
        return _fitted(gradients, wanted, arguments)

    @staticmethod
    def backward(ctx: Any, *direction: Tensor | None) -> Any:
        out, state, d_out, d_lse, _, *arguments = kept(ctx)
        if not _any(direction):
            return (None,) * len(ctx.needs_input_grad)
        point, needs = Point(out, state, arguments), ctx.needs_input_grad
        tangents = point.tangents(direction)
        by_point = point.curvature(d_out, d_lse, _bits(_chosen(needs[5:])), direction, tangents)
        by_upstream = (x if need else None for x, need in zip(tangents, needs[2:4], strict=True))
        return None, None, *by_upstream, None, *_placed(by_point, len(arguments))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        out, state, d_out, d_lse, wanted, *arguments = kept(ctx)
        point = Point(out, state, arguments)
        by_point = point.curvature(d_out, d_lse, wanted, _chosen(tangents[5:]))
        by_upstream = point.gradients(tangents[2], tangents[3], wanted)
        return tuple(
            y if x is None else x if y is None else x + y
            for x, y in zip(by_point, by_upstream, strict=True)
        )


class Attention(Mapped):
    """The operator and the eager Function share `setup_context` and `backward` with it."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return operators.operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        keep(ctx, (output[0], output[2], *inputs))

    @staticmethod
    def backward(
        ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, d_state: Tensor | None
    ) -> Any:
        out, state, *arguments = kept(ctx)
        if d_state is not None:
            # The state's maximum counts as a constant, so its sum changes as the log-sum-exp does.
            through_sum = d_state[..., 1] * state[..., 1]
            d_lse = through_sum if d_lse is None else d_lse + through_sum
        needs = ctx.needs_input_grad
        gradients = Point(out, state, arguments).gradients(d_out, d_lse, _bits(_chosen(needs)))
        return tuple(_placed(gradients, len(needs)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        out, state, *arguments = kept(ctx)
        moved, lse = Point(out, state, arguments).tangents(_chosen(tangents))
        return moved, lse, torch.stack([torch.zeros_like(lse), state[..., 1] * lse], -1)
