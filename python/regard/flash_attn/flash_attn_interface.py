"""flash_attn's attention functions. Results are always deterministic."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from regard._request import make_request, run
from regard.flash_attn._kvcache import attend_paged, flash_attn_with_kvcache
from regard.flash_attn._translate import (
    attend,
    flash_lse,
    require_device,
    require_ranks,
    to_options,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _results(out: Tensor, lse: Tensor | None) -> Any:
    """The third result, which flash_attn fills only to test its dropout, is always empty."""
    return out if lse is None else (out, flash_lse(lse), out.new_empty(0))


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q (B, L, H, D), k and v (B, S, Hkv, D) -> (B, L, H, D). The log-sum-exp is (B, H, L)."""
    function = "flash_attn_func"
    require_ranks(function, ("batch", "length", "heads", "head size"), q=q, k=k, v=v)
    options = to_options(k.shape[1], softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _results(
        *attend(function, q, k, v, bool(return_attn_probs), dropout=dropout_p, **options)
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q (T, H, D), k and v (S, Hkv, D) -> (T, H, D). The log-sum-exp is (H, T).

    With `block_table`, k and v are (pages, page size, Hkv, D), and there is no gradient.
    """
    function = "flash_attn_varlen_func"
    require_device(function, q)
    options = to_options(max_seqlen_k, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["dropout"] = dropout_p
    if block_table is None:
        offsets = {"q_offsets": cu_seqlens_q, "k_offsets": cu_seqlens_k}
        request = make_request(
            function, {"q": q, "k": k, "v": v}, offsets, return_lse=True, **options
        )
        out, lse = run(request)
    else:
        require_ranks(function, ("tokens", "heads", "head size"), q=q)
        require_ranks(function, ("pages", "page size", "heads", "head size"), k=k, v=v)
        out, lse = attend_paged(
            function, q, k, v, block_table, cu_seqlens_k.diff(), cu_seqlens_q, **options
        )
    return _results(out, lse.T if return_attn_probs else None)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    require_ranks(
        "flash_attn_qkvpacked_func", ("batch", "length", "3", "heads", "head size"), qkv=qkv
    )
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    require_ranks("flash_attn_kvpacked_func", ("batch", "length", "2", "heads", "head size"), kv=kv)
    k, v = kv.unbind(2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    require_ranks(
        "flash_attn_varlen_qkvpacked_func", ("tokens", "3", "heads", "head size"), qkv=qkv
    )
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    require_ranks("flash_attn_varlen_kvpacked_func", ("tokens", "2", "heads", "head size"), kv=kv)
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )
