"""Attention with a traced score_mod, and its gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from regard import _library
from regard._library import Request
from regard._request import make_request
from regard._torch import attention, tensors
from regard._torch.flex.graph import Traced
from regard._torch.flex.masks import to_blocks
from regard._torch.flex.tracing import trace
from regard._torch.functions import last_derivative
from regard._torch.operators import run_kernel


def _group(q: Tensor, k: Tensor) -> int:
    return max(q.shape[1] // max(k.shape[1], 1), 1)


class _Flex(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, traced: Traced, *inputs: Tensor) -> Any:
        program = traced.program(_group(*inputs[:2]))
        out, lse, state = run_kernel(replace(request, program=program))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(state)
        ctx.save_for_backward(out, state, *inputs)
        ctx.request = replace(request, arrays={"blocks": request.arrays.get("blocks")})
        ctx.traced = replace(traced, tables=[])
        return out, lse, state

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _d_state: None) -> Any:
        out, state, *inputs = ctx.saved_tensors
        needs = ctx.needs_input_grad[2:]

        def compute() -> tuple[Tensor | None, ...]:
            d_tables = [
                torch.empty_like(table, dtype=state.dtype) if need else None
                for table, need in zip(inputs[3:], needs[3:], strict=True)
            ]
            request = replace(
                ctx.request,
                arrays=ctx.request.arrays | dict(zip("qkv", inputs, strict=False)),
                program=replace(ctx.traced, tables=inputs[3:]).program(
                    _group(*inputs[:2]), d_tables
                ),
            )
            upstream = torch.zeros_like(out) if d_out is None else d_out
            known = {"out": out, "state": state, "d_out": upstream, "d_lse": d_lse}
            wanted = [name for name, need in zip("qkv", needs, strict=False) if need]
            found = _library.backward(tensors, request, known, wanted)
            return tuple(
                None if gradient is None else tensors.fit(gradient, x)
                for gradient, x in zip((*map(found.get, "qkv"), *d_tables), inputs, strict=True)
            )

        return None, None, *last_derivative("a score_mod", compute, d_out, d_lse, *inputs)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Any] | None,
    block_mask: Any,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp and each row's largest score."""
    q, k, v = map(tensors.autocast, (q, k, v))
    dtype, sum_dtype = q.dtype, torch.promote_types(q.dtype, torch.float32)
    shape = (*q.shape[:3], k.shape[2])
    blocks = None if block_mask is None or 0 in shape else to_blocks(block_mask, shape)
    traced = None if score_mod is None else trace(score_mod, shape, sum_dtype)
    if traced is not None and traced.wide:
        q, k, v = q.double(), k.double(), v.double()
    arrays = {"q": q, "k": k, "v": v}
    request = make_request("flex_attention", arrays, {}, scale=scale, blocks=blocks)
    request.want_lse = request.want_state = True
    request.heads_inner = 0 < q.stride(1) < q.stride(2)  # PyTorch lays its output out as q.
    if traced is None:
        out, lse, state = attention.run(request)
    else:
        out, lse, state = _Flex.apply(request, traced, q, k, v, *traced.tables)
    return out.to(dtype), lse.to(sum_dtype), state[..., 0].detach().to(sum_dtype)
