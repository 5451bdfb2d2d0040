"""Attention's weights as the adapters return them: with a gradient."""

from typing import Any

import torch
from torch import Tensor

from regard import _library
from regard._inspection import attention_weights
from regard._options import DIFFERENTIABLE
from regard._request import make_request
from regard._torch import tensors
from regard._torch.functions import last_derivative


def _gradients(inputs: dict[str, Any], wanted: list[str], d_weights: Tensor) -> dict[str, Tensor]:
    """The weights are the gradient of the log-sum-exps by the bias. A Hessian is symmetric, so
    their own gradient is that of the log-sum-exps, moved along a bias of `d_weights`."""
    options = dict(inputs)
    q, k = options.pop("q"), options.pop("k")
    zero = k.new_zeros(())
    arrays = {"q": q, "k": k, "v": zero.expand(*k.shape[:-1], 1)}
    request = make_request("attention_weights", arrays, {}, return_state=True, **options)
    out, _, state = _library.forward(tensors, request)
    direction = {name: zero.expand(x.shape) for name, x in arrays.items()} | {"bias": d_weights}
    known = {"out": out, "state": state}
    moved, lse = _library.tangent(tensors, request, known, direction)
    known |= {"d_out": out, "d_lse": torch.ones_like(lse), "out_tangent": moved, "lse_tangent": lse}
    return _library.backward(tensors, request, known, wanted, direction)


def _versions(inputs: dict[str, Any]) -> list[int]:
    return [x._version for x in inputs.values() if isinstance(x, Tensor) and not x.is_inference()]


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: dict[str, Any], *_variables: Tensor | None) -> Tensor:
        # Not saved as tensors: a checkpoint may run its layer again without asking for weights.
        ctx.inputs, ctx.versions = inputs, _versions(inputs) if any(ctx.needs_input_grad) else None
        ctx.set_materialize_grads(False)
        weights: Tensor = attention_weights(**inputs)
        return weights

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor | None) -> Any:
        inputs, needs = ctx.inputs, ctx.needs_input_grad[1:]
        if d_weights is None:
            return None, *[None] * len(needs)
        if ctx.versions != _versions(inputs):
            raise RuntimeError("an input of the attention weights has been changed in place since")
        wanted = [name for name, need in zip(DIFFERENTIABLE, needs, strict=True) if need]

        def compute() -> tuple[Tensor | None, ...]:
            found = _gradients(inputs, wanted, d_weights)
            return tuple(
                tensors.fit(found[name], inputs[name]) if name in found else None
                for name in DIFFERENTIABLE
            )

        return None, *last_derivative("the weights", compute, d_weights, *inputs.values())


def weights_of(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    q, k = tensors.autocast(q), tensors.autocast(k)
    inputs = {"q": q, "k": k, **options}
    weights: Tensor = _Weights.apply(inputs, *map(inputs.get, DIFFERENTIABLE))
    return weights.to(q.dtype)
