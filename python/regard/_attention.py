"""The public attention functions. docs/attention.md defines what each option means."""

from __future__ import annotations

from typing import Any

from regard import _request
from regard._block_mask import BlockMask
from regard._kinds import Array, ArrayLike
from regard._request import make_request, run
from regard._skipping import SkipReport


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_offset: int | ArrayLike | None = None,
    key_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    blocks: BlockMask | None = None,
    tolerance: float = 0.0,
    report: SkipReport | None = None,
    return_lse: bool = False,
    return_state: bool = False,
) -> Array | Any:
    """Exact attention, softmax(scale · q·kᵀ)·v, in memory linear in the lengths.

    Args:
        q: (..., H, Lq, D), with any strides. Leading axes broadcast; (Lq, D) is one head.
        k: (..., Hkv, Lk, D). Query head h reads KV head h // (H / Hkv).
        v: (..., Hkv, Lk, Dv).
        scale: Multiplies q·k. The default is 1/√D.
        causal: A query sees no key after its own position.
        window: (left, right): position p sees keys p - left to p + right. None leaves a side open.
        query_offset: Query i stands at position i + query_offset. An integer or (B,). The default
            is Lk - Lq, as decoding needs; PyTorch's alignment is 0.
        key_lengths: (B,). The keys from there on are hidden.
        mask: Boolean, broadcast to (..., H, Lq, Lk). True keeps a key.
        bias: Added to the scores, broadcast to (..., H, Lq, Lk). -inf hides a key.
        softcap: Limits scores to softcap · tanh(s / softcap), before the bias.
        alibi_slopes: (H,) or (B, H). Subtracts slope · |position - key index|.
        sinks: (H,) or (B, H). A logit that joins the softmax denominator only.
        dropout: The probability that a weight is cleared. The others are divided by 1 - dropout.
        seed: Fixes which weights dropout clears. NumPy arrays need one; for tensors the default is
            drawn from PyTorch's generator.
        blocks: A sparse pattern. The time follows its visible blocks.
        tolerance: Lets the call leave out keys that have at most this much of a row's weight in
            all. The output moves by at most tolerance · max|v|. It has no gradient.
        report: Is told how much the tolerance skipped.
        return_lse: Also return each row's log-sum-exp, (..., H, Lq).
        return_state: Also return each row's largest score m and its sum of exp(s - m),
            (..., H, Lq, 2).

    Returns:
        The output, (..., H, Lq, Dv), of q's kind and type, or a tuple of it and what else was asked
        for. A row that sees no key is 0.
    """
    if (
        window is query_offset is key_lengths is softcap is None
        and alibi_slopes is sinks is seed is blocks is report is None
        and return_lse is return_state is False
        and type(dropout) is type(tolerance) is float
        and not (dropout or tolerance)
        and _request.direct is not None
    ):
        out = _request.direct.attend((q, k, v, mask, bias), scale, causal)
        if out is not None:
            return out
    request = make_request(
        "attention",
        {"q": q, "k": k, "v": v},
        {},
        scale=scale,
        causal=causal,
        window=window,
        query_offset=query_offset,
        key_lengths=key_lengths,
        mask=mask,
        bias=bias,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout=dropout,
        seed=seed,
        blocks=blocks,
        tolerance=tolerance,
        report=report,
    )
    return run(request, return_lse, return_state)


def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: ArrayLike,
    k_offsets: ArrayLike,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_offset: int | ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    tolerance: float = 0.0,
    report: SkipReport | None = None,
    return_lse: bool = False,
    return_state: bool = False,
) -> Array | Any:
    """Attention within each of B sequences that are packed end to end.

    q is (Tq, H, D), k is (Tk, Hkv, D) and v is (Tk, Hkv, Dv). Sequence b has the rows from
    offsets[b] up to offsets[b + 1], so both offsets are (B + 1,) and start at 0. The options are
    those of `attention`, with positions counted within each sequence.

    The output is (Tq, H, Dv), and 0 past the last offset. The log-sum-exp is (Tq, H).
    """
    request = make_request(
        "attention_varlen",
        {"q": q, "k": k, "v": v},
        {"q_offsets": q_offsets, "k_offsets": k_offsets},
        scale=scale,
        causal=causal,
        window=window,
        query_offset=query_offset,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout=dropout,
        seed=seed,
        tolerance=tolerance,
        report=report,
    )
    return run(request, return_lse, return_state)


def additive_attention(
    q: Array,
    k: Array,
    v: Array,
    w: ArrayLike,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_offset: int | ArrayLike | None = None,
    key_lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    blocks: BlockMask | None = None,
    return_lse: bool = False,
    return_state: bool = False,
) -> Array | Any:
    """Attention with the scores Σ_d w[d] · tanh(q[d] + k[d]), unscaled, in linear memory.

    w is (D,), or (H, D) with a row for each head. The rest is as in `attention`.
    """
    request = make_request(
        "additive_attention",
        {"q": q, "k": k, "v": v},
        {"w": w},
        causal=causal,
        window=window,
        query_offset=query_offset,
        key_lengths=key_lengths,
        mask=mask,
        bias=bias,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout=dropout,
        seed=seed,
        blocks=blocks,
    )
    return run(request, return_lse, return_state)
