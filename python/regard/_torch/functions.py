"""Parts of autograd Functions that work under torch.func and in forward mode."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch._compile import _disable_dynamo

from regard._torch.calls import second_derivative_refusal


def is_vectorised(x: object) -> bool:
    return isinstance(x, Tensor) and is_legacy_batchedtensor(x)


def keep(ctx: Any, values: Sequence[Any]) -> None:
    """For `kept`, in `backward` and in `jvp`. A missing gradient or tangent is then None."""
    ctx.set_materialize_grads(False)
    tensors = [x if isinstance(x, Tensor) else None for x in values]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.others = [None if isinstance(x, Tensor) else x for x in values]


def kept(ctx: Any) -> list[Any]:
    return [y if x is None else x for x, y in zip(ctx.saved_tensors, ctx.others, strict=True)]


class Mapped(torch.autograd.Function):
    """A Function that returns a tuple. Under `vmap` it runs once for each example."""

    @classmethod
    @_disable_dynamo  # The compiler would take `forward` alone, and drop the tangents.
    def call(cls, *inputs: Any) -> Any:
        """`forward` must call an operator. That is what tracers see, and what the older `vmap` of
        `vectorize=True` keeps the history of."""
        return cls.forward(*inputs) if any(map(is_vectorised, inputs)) else cls.apply(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        keep(ctx, inputs)

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[int | None], *inputs: Any) -> Any:
        def example(x: Any, axis: int | None, index: int) -> Any:
            if axis is None:
                return x
            # An empty batch still needs the shapes of its results.
            return x.select(axis, index) if info.batch_size else x.sum(axis).to(x.dtype)

        results = [
            cls.call(*(example(x, axis, index) for x, axis in zip(inputs, axes, strict=True)))
            for index in range(max(info.batch_size, 1))
        ]
        outputs = tuple(
            None if each[0] is None else torch.stack(each)[: info.batch_size]
            for each in zip(*results, strict=True)
        )
        return outputs, tuple(None if x is None else 0 for x in outputs)


class _Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, compute: Callable[[], Any], *_inputs: Any) -> Any:
        ctx.what = what
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        second_derivative_refusal(ctx.what)()


def last_derivative(what: str, compute: Callable[[], Any], *inputs: Any) -> Any:
    """Computes gradients that depend on `inputs`, and that are an error to differentiate.

    PyTorch's `once_differentiable` lets them pass for constants if the upstream gradient is one.
    """
    return _Once.apply(what, compute, *inputs)
