"""The weights of `nn.MultiheadAttention`."""

from typing import Any

import torch
from torch import Tensor

from regard._torch.calls import is_functional
from regard._torch.functions import is_vectorised
from regard._torch.tensors import autocast
from regard._torch.weights import weights_of
from regard.torch._handing_on import count_handed_on


class _AnyOrder(torch.autograd.Function):
    """With weights, PyTorch's module has derivatives of any order. So a backward pass that is
    recorded or transformed goes through PyTorch's formula, and any other through the kernels."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, weights: Tensor, *inputs: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        results = out.detach(), weights.detach()
        if not weights.requires_grad:
            ctx.mark_non_differentiable(results[1])
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        needs = ctx.needs_input_grad[2:]
        given = [at for at, x in enumerate(upstream) if x is not None]
        records = torch.is_grad_enabled()
        if not given or not (records or is_functional() or any(map(is_vectorised, upstream))):
            return *upstream, *[None] * len(needs)
        count_handed_on("a higher derivative with need_weights=True")
        with torch.enable_grad():
            inputs = [None if x is None else x.view_as(x) for x in ctx.saved_tensors]
            q, k, v, bias, mask = inputs
            assert q is not None
            bias = q.new_zeros(()) if bias is None else bias.to(q.dtype)
            bias = bias if mask is None else torch.where(mask, bias, -torch.inf)
            results = torch.ops.aten._scaled_dot_product_attention_math(q, k, v, bias)
        found = iter(
            torch.autograd.grad(
                [results[at] for at in given],
                [x for x, need in zip(inputs, needs, strict=True) if need and x is not None],
                [x for x in upstream if x is not None],
                create_graph=records,
                allow_unused=True,
            )
        )
        return None, None, *(next(found) if need else None for need in needs)


def with_weights(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, masks: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    inputs = *map(autocast, (q, k, v)), masks.get("bias"), masks.get("mask")
    results: tuple[Tensor, Tensor] = _AnyOrder.apply(out, weights_of(q, k, masks), *inputs)
    return results
