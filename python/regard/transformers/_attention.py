"""The function that a model's attention layers call."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from regard._ops.attention import run_directly
from regard._request import make_request, run
from regard.torch._handing_on import count_handed_on, reason_to_hand_on
from regard.transformers._masks import CompactMask, Pattern


def _refuse_unsupported(module: torch.nn.Module, options: dict[str, Any]) -> None:
    for selection in ("indices", "block_indices"):
        if options.get(selection) is not None:
            raise ValueError(
                f'{type(module).__name__} selects keys by `{selection}`, which "regard" does not '
                'support: load the model with attn_implementation="sdpa" or "eager"'
            )
    if type(options.get("cache")).__name__ == "PagedAttentionCache":
        raise ValueError('"regard" does not support continuous batching: use `generate`')
    if options.get("output_attentions"):
        raise ValueError(
            '"regard" never forms the attention weights: for output_attentions=True, '
            'load the model with attn_implementation="eager"'
        )


def _offsets_of(ids: Tensor) -> Tensor:
    """The bounds of the runs of equal ids in (B, L), among its B·L tokens."""
    starts = torch.nn.functional.pad(ids.diff() != 0, (1, 0), value=True).flatten()
    return torch.nn.functional.pad(starts.nonzero().flatten(), (0, 1), value=starts.numel())


def _given_offsets(query: Tensor, key: Tensor, options: dict[str, Any]) -> dict[str, Tensor] | None:
    """Those of a flattened batch, as Transformers gives them to FlashAttention."""
    queries, keys = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if queries is None or keys is None or torch.compiler.is_compiling():
        return None
    if len(query) != 1 or query.shape[2] != queries[-1] or key.shape[2] != keys[-1]:
        return None  # They are meant for another of the model's layers.
    return {"q_offsets": queries, "k_offsets": keys}


def attend(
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
    _refuse_unsupported(module, kwargs)
    bias, softcap = kwargs.get("position_bias"), kwargs.get("softcap")
    sinks = kwargs.get("s_aux", kwargs.get("sinks"))
    if attention_mask is bias is softcap is sinks is None and not dropout and query.shape[2] == 1:
        out = run_directly(query, key, value, scaling, False, None, True, True)
        if out is not None:
            return out.transpose(1, 2), None

    mask, pattern, offsets = attention_mask, Pattern(), None
    if isinstance(mask, CompactMask):
        packed = mask.row.dtype is not torch.bool
        fits = mask.shape[2:] == (query.shape[2], key.shape[2])
        if not (mask.is_compact and fits) or (packed and bias is not None):
            mask = mask.dense()
    reason = reason_to_hand_on(
        (query, key, value, mask.row if isinstance(mask, CompactMask) else mask, bias, sinks)
    )
    if reason is not None:
        if softcap is not None or sinks is not None:
            raise ValueError(
                f"Regard's kernel cannot take this call ({reason}), and PyTorch's has no softcap "
                'or sinks: load the model with attn_implementation="eager"'
            )
        count_handed_on(reason)
        mask = mask.dense() if isinstance(mask, CompactMask) else mask
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, **kwargs)[
            0
        ], None

    if isinstance(mask, CompactMask):
        pattern, row = mask.pattern, mask.row
        mask = row[:, None, None, :] if row.dtype is torch.bool else None
        if mask is None:
            offsets = dict.fromkeys(("q_offsets", "k_offsets"), _offsets_of(row))
        elif bias is None and (given := _given_offsets(query, key, kwargs)) and row.all():
            offsets, mask = given, None
    elif mask is None:
        # Transformers leaves a causal mask out only where PyTorch's top-left alignment is right, or
        # where a single query sees every key.
        causal = kwargs.get("is_causal")
        if (getattr(module, "is_causal", True) if causal is None else causal) and query.shape[
            2
        ] > 1:
            pattern = Pattern(right=0)
        offsets = _given_offsets(query, key, kwargs) if bias is None else None
    elif mask.is_floating_point():
        bias, mask = mask if bias is None else bias + mask, None

    options = {
        "scale": scaling,
        "window": (pattern.left, pattern.right),
        "softcap": softcap,
        "sinks": sinks,
        "dropout": dropout,
    }
    inputs = {"q": query, "k": key, "v": value}
    if offsets is not None:
        tokens = {name: x.transpose(1, 2).flatten(0, 1) for name, x in inputs.items()}
        packed_out = run(make_request("attention_varlen", tokens, offsets, **options))
        return packed_out.unflatten(0, (query.shape[0], -1)), None
    request = make_request(
        "attention", inputs, {}, query_offset=pattern.offset, mask=mask, bias=bias, **options
    )
    request.heads_inner = True
    return run(request).transpose(1, 2), None
