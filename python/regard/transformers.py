"""Importing this lets Transformers load a model with `attn_implementation="regard"`."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from regard._request import make_request, run
from regard.torch._sdpa import count_handed_on, reason_to_hand_on

__all__: list[str] = []

_NAME = "regard"


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """(B, H, L, D) in, and (B, L, H, Dv) out."""
    for selection in ("indices", "block_indices"):
        if kwargs.get(selection) is not None:
            raise ValueError(
                f'{type(module).__name__} selects keys by `{selection}`, which "{_NAME}" does not '
                'support: load the model with attn_implementation="sdpa" or "eager"'
            )
    if kwargs.get("output_attentions"):
        raise ValueError(
            f'"{_NAME}" never forms the attention weights: for output_attentions=True, '
            'load the model with attn_implementation="eager"'
        )
    bias, softcap = kwargs.get("position_bias"), kwargs.get("softcap")
    sinks = kwargs.get("s_aux", kwargs.get("sinks"))

    reason = reason_to_hand_on((query, key, value, attention_mask, bias, sinks))
    if reason is not None:
        if softcap is not None or sinks is not None:
            raise ValueError(
                f"Regard's kernel cannot take this call ({reason}), and PyTorch's has no softcap "
                'or sinks: load the model with attn_implementation="eager"'
            )
        count_handed_on(reason)
        out, _ = sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, **kwargs
        )
        return out, None

    # A mask holds the causal pattern and any window. Transformers leaves it out only where
    # PyTorch's top-left alignment is right, or where a single query sees every key.
    causal = kwargs.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    causal = bool(causal) and attention_mask is None and query.shape[2] > 1
    if attention_mask is not None and attention_mask.is_floating_point():
        bias = attention_mask if bias is None else bias + attention_mask
        attention_mask = None

    request = make_request(
        "attention",
        {"q": query, "k": key, "v": value},
        {},
        scale=scaling,
        causal=causal,
        query_offset=0,
        mask=attention_mask,
        bias=bias,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
    )
    request.heads_inner = True
    return run(request).transpose(1, 2), None


def _refuse_models_with_their_own_attention() -> None:
    """Transformers accepts a registered name for any model. One that has its own attention code
    would then read our boolean masks as additive ones, and be silently wrong."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == _NAME and not (
            model._can_set_attn_implementation()
            and (model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn)
        ):
            raise ValueError(
                f"{type(model).__name__} has its own attention code, so it cannot use "
                f'attn_implementation="{_NAME}": leave that argument out'
            )
        return choose(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = checked


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, sdpa_mask)  # Without this, no padding mask would arrive.
_refuse_models_with_their_own_attention()
