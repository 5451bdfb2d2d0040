"""The public attention functions. docs/attention.md defines what each option means."""

from __future__ import annotations

from typing import Any, Unpack

from regard import _request
from regard._kinds import Array, ArrayLike
from regard._options import (
    AdditiveOptions,
    DenseOptions,
    RaggedOptions,
    defaults_of,
    refuse_unknown,
    spelled_out,
)
from regard._request import make_request, run

_DENSE, _RAGGED, _ADDITIVE = map(defaults_of, (DenseOptions, RaggedOptions, AdditiveOptions))


@spelled_out(DenseOptions)
def attention(
    q: Array,
    k: Array,
    v: Array,
    **options: Unpack[DenseOptions],
) -> Array | Any:
    """Exact attention, softmax(scale · q·kᵀ)·v, in memory linear in the lengths.

    Args:
        q: (..., H, Lq, D), with any strides. Leading axes broadcast; (Lq, D) is one head.
        k: (..., Hkv, Lk, D). Query head h reads KV head h // (H / Hkv).
        v: (..., Hkv, Lk, Dv).
        **options

    Returns:
        The output, (..., H, Lq, Dv), of q's kind and type, or a tuple of it and what else was asked
        for. A row that sees no key is 0.
    """
    if _request.direct is not None:
        out = _request.direct.attend(q, k, v, options, _DENSE)
        if out is not None:
            return out
    refuse_unknown("attention", options, _DENSE)
    return run(make_request("attention", {"q": q, "k": k, "v": v}, {}, **options))


@spelled_out(RaggedOptions)
def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: ArrayLike,
    k_offsets: ArrayLike,
    **options: Unpack[RaggedOptions],
) -> Array | Any:
    """Attention within each of B sequences that are packed end to end.

    q is (Tq, H, D), k is (Tk, Hkv, D) and v is (Tk, Hkv, Dv). Sequence b has the rows from
    offsets[b] up to offsets[b + 1], so both offsets are (B + 1,) and start at 0. The options are
    those of `attention`, with positions counted within each sequence.

    The output is (Tq, H, Dv), and 0 past the last offset. The log-sum-exp is (Tq, H).
    """
    refuse_unknown("attention_varlen", options, _RAGGED)
    offsets = {"q_offsets": q_offsets, "k_offsets": k_offsets}
    return run(make_request("attention_varlen", {"q": q, "k": k, "v": v}, offsets, **options))


@spelled_out(AdditiveOptions)
def additive_attention(
    q: Array,
    k: Array,
    v: Array,
    w: ArrayLike,
    **options: Unpack[AdditiveOptions],
) -> Array | Any:
    """Attention with the scores Σ_d w[d] · tanh(q[d] + k[d]), unscaled, in linear memory.

    w is (D,), or (H, D) with a row for each head. The rest is as in `attention`.
    """
    refuse_unknown("additive_attention", options, _ADDITIVE)
    return run(make_request("additive_attention", {"q": q, "k": k, "v": v}, {"w": w}, **options))
