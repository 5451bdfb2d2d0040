"""PyTorch's `scaled_dot_product_attention`, translated to Regard's options."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_torch_function_mode_enabled

from regard import _core
from regard._request import make_request, run
from regard._scalars import flag, number
from regard._torch import direct
from regard._torch.tensors import autocast
from regard.torch._handing_on import count_handed_on, reason_to_hand_on
from regard.torch._modes import MODE_REASON, intercepts, is_intercepted, offer

_FUNCTION = "scaled_dot_product_attention"
_pytorch_attention = torch._C._nn.scaled_dot_product_attention


class ArgumentError(RuntimeError, IndexError, ValueError):
    """For bad arguments PyTorch raises one of the first two, and Regard the third."""


def _heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() >= 3 else 1


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if _heads(tensor) == heads:
        return tensor
    if _heads(tensor) == 1:
        return tensor.expand(*tensor.shape[:-3], heads, *tensor.shape[-2:])
    return tensor.repeat_interleave(heads // _heads(tensor), dim=-3)


def _match_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    """PyTorch broadcasts the head axis like any other, and lets K and V differ in it."""
    counts = _heads(q), _heads(k), _heads(v)
    if counts[0] == counts[1] == counts[2]:
        return q, k, v
    heads = counts[0] if enable_gqa else next(count for count in counts if count != 1)
    if enable_gqa and any(count == 0 or heads % count for count in counts[1:]):
        raise ValueError(
            f"{_FUNCTION}: key and value have {counts[1]} and {counts[2]} heads, "
            f"expected divisors of the query's {heads}"
        )
    if not enable_gqa and any(count not in (1, heads) for count in counts):
        raise ValueError(
            f"{_FUNCTION}: query, key and value have {counts} heads, "
            "expected counts that broadcast, or enable_gqa=True"
        )
    kv_heads = counts[1] if counts[1] == counts[2] else math.lcm(counts[1], counts[2])
    return _with_heads(q, heads), _with_heads(k, kv_heads), _with_heads(v, kv_heads)


def _as_causal_bias(mask: Tensor | None) -> Any:
    """Importing its module would take seconds, and whoever has one has done that."""
    if mask is None or type(mask) is Tensor:
        return None
    module = sys.modules.get("torch.nn.attention.bias")
    return mask if module is not None and isinstance(mask, module.CausalBias) else None


def _number(name: str, value: Any) -> Any:
    """PyTorch also takes True and False, and a tensor without axes or a gradient."""
    if isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad:
        return float(value)
    return float(value) if isinstance(value, bool) else number(_FUNCTION, name, value)


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> None:
    """Refuses what PyTorch refuses and Regard would take."""
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"{_FUNCTION}: query, key and value have types {q.dtype}, {k.dtype} and {v.dtype}, "
            "expected one type"
        )
    if mask is None:
        return
    if is_causal:
        raise ValueError(f"{_FUNCTION}: attn_mask is given with is_causal=True, expected only one")
    if mask.dim() < 2 and q.dim() == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]:
        raise ValueError(
            f"{_FUNCTION}: attn_mask has shape {tuple(mask.shape)}, expected (..., L, S)"
        )
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise TypeError(
            f"{_FUNCTION}: attn_mask has type {mask.dtype}, expected bool, float32 or {q.dtype}"
        )


def _heads_inner(q: Tensor) -> bool:
    """PyTorch lays its output out as q: callers transpose it back, and may then `view` it."""
    strides = q.stride()
    return len(strides) >= 3 and 0 < strides[-3] < strides[-2]


def _directly(
    q: Any, k: Any, v: Any, mask: Any, causal: Any, scale: Any, grouped: Any
) -> Tensor | None:
    if (
        torch.compiler.is_compiling()
        or type(q) is not Tensor
        or type(k) is not Tensor
        or q.is_nested
        or k.is_nested
        or causal is None
    ):
        return None
    if q.layout is not torch.strided or not (
        grouped is True or (grouped is False and q.shape[:2] == k.shape[:2])
    ):
        return None
    options: dict[str, Any] = {} if causal is False else {"causal": causal, "query_offset": 0}
    if scale is not None:
        options["scale"] = scale
    if mask is not None:
        if (
            type(mask) is not Tensor
            or causal is not False
            or mask.dtype not in (torch.bool, q.dtype)
        ):
            return None
        options["mask" if mask.dtype is torch.bool else "bias"] = mask
    swapped = _heads_inner(q)
    out = direct.attend(q, k, v, options, None, swapped)
    return out.transpose(1, 2) if swapped and out is not None else out


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` on Regard's kernel.

    A call that the kernel cannot take, such as one on another device, is handed on to PyTorch.
    `regard.torch.call_counts()` says how many were, and why.
    """
    if _is_torch_function_mode_enabled() and is_intercepted():
        count_handed_on(MODE_REASON)
        return offer(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if type(dropout_p) is float and not dropout_p:
        plain = _directly(query, key, value, attn_mask, is_causal, scale, enable_gqa)
        if plain is not None:
            return plain
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        # PyTorch names the wrong argument, or lets a stand-in such as torch.fx's record the call.
        return _pytorch_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    causal, offset = flag(_FUNCTION, "is_causal", is_causal), 0
    bias = _as_causal_bias(attn_mask)
    if bias is not None:
        if causal:
            raise ValueError(
                f"{_FUNCTION}: a CausalBias is given with is_causal=True, expected only one"
            )
        tensors, causal = tensors[:3], True
        if bias.variant.name == "LOWER_RIGHT":
            offset = bias.seq_len_kv - bias.seq_len_q
            if offset and (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
                raise ArgumentError(f"{_FUNCTION}: the CausalBias is for other lengths than these")
    reason = reason_to_hand_on(tensors)
    if reason is None and any(type(x) is not Tensor and intercepts(x) for x in tensors):
        reason = "a tensor's __torch_function__"
    if reason is None and not all(
        2 <= x.dim() <= _core.max_rank and 1 <= x.shape[-1] <= _core.max_head_dim
        for x in tensors[:3]
    ):
        reason = "rank or head size out of range"
    if reason is not None:
        count_handed_on(reason)
        # A CausalBias knows PyTorch's function by its place, where `patch` may have put this one.
        function: Any = offer if bias is None else bias._dispatch
        handed_on: Tensor = function(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return handed_on

    dropout = _number("dropout_p", dropout_p)
    scale = None if scale is None else _number("scale", scale)
    grouped = flag(_FUNCTION, "enable_gqa", enable_gqa)
    q, k, v, *masks = [autocast(tensor) for tensor in tensors]
    mask = masks[0] if masks else None
    try:
        _check(q, k, v, mask, is_causal)
        q, k, v = _match_heads(q, k, v, grouped)
        request = make_request(
            _FUNCTION,
            {"q": q, "k": k, "v": v},
            {},
            dropout=dropout,
            scale=scale,
            causal=causal,
            query_offset=offset,
            **{"mask" if mask is not None and mask.dtype is torch.bool else "bias": mask},
        )
        request.heads_inner = _heads_inner(q)
        out: Tensor = run(request)
    except (ValueError, TypeError) as error:
        raise ArgumentError(*error.args) from None
    return out
