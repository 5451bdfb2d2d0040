"""Gradients without autograd, for NumPy arrays above all."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from regard._kinds import Array, ArrayLike, is_tensor
from regard._library import backward
from regard._options import (
    DIFFERENTIABLE,
    AdditiveOptions,
    DenseOptions,
    RaggedOptions,
    refuse_unknown,
)
from regard._request import kind_of, make_request


@dataclass(frozen=True, kw_only=True)
class Gradients:
    """Each has its input's shape and type, or is None if that was not given or not asked for."""

    q: Any = None
    k: Any = None
    v: Any = None
    bias: Any = None
    sinks: Any = None
    w: Any = None
    relative_bias: Any = None
    alibi_slopes: Any = None


def _gradients(
    function: str,
    forward_options: type,
    qkv: dict[str, Any],
    required: dict[str, Any],
    results: dict[str, Any],
    wrt: Collection[str] | None,
    options: dict[str, Any],
) -> Gradients:
    known = dict(forward_options.__annotations__)
    for output in ("report", "return_lse", "return_state"):
        known.pop(output, None)
    refuse_unknown(function, options, known)
    if results["d_lse"] is None:
        del results["d_lse"]
    kind = kind_of(function, qkv | results)
    request = make_request(function, qkv, required, **options)
    given = [name for name in DIFFERENTIABLE if name in request.arrays]
    usual = [name for name in given if name != "alibi_slopes"]  # They are seldom learned.
    wanted = usual if wrt is None else list([wrt] if isinstance(wrt, str) else wrt)
    for name in wanted:
        if name not in given:
            raise ValueError(f"{function}: wrt has {name!r}, expected some of {given}")
    if is_tensor(qkv["q"]):
        from regard._torch.gpu import place

        kind = place(request)
    gradients = backward(kind, request, results, wanted)
    return Gradients(
        **{name: kind.fit(gradient, request.arrays[name]) for name, gradient in gradients.items()}
    )


def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    state: Array,
    d_out: Array,
    *,
    d_lse: Array | None = None,
    wrt: Collection[str] | None = None,
    **options: Any,
) -> Gradients:
    """The gradients of `attention`.

    Args:
        q: As in the forward call, like `k`, `v` and `options`. Dropout needs the same seed.
        out: What that call returned with `return_state=True`, like `state`.
        d_out: The loss's gradient with respect to `out`.
        d_lse: Its gradient with respect to the log-sum-exp, if it uses that.
        wrt: The names of the inputs to differentiate. The default is all that have a gradient,
            but for `alibi_slopes`.
    """
    results = {"out": out, "state": state, "d_out": d_out, "d_lse": d_lse}
    return _gradients(
        "attention_backward", DenseOptions, {"q": q, "k": k, "v": v}, {}, results, wrt, options
    )


def attention_varlen_backward(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: ArrayLike,
    k_offsets: ArrayLike,
    out: Array,
    state: Array,
    d_out: Array,
    *,
    d_lse: Array | None = None,
    wrt: Collection[str] | None = None,
    **options: Any,
) -> Gradients:
    """The gradients of `attention_varlen`. See `attention_backward`."""
    offsets = {"q_offsets": q_offsets, "k_offsets": k_offsets}
    results = {"out": out, "state": state, "d_out": d_out, "d_lse": d_lse}
    return _gradients(
        "attention_varlen_backward",
        RaggedOptions,
        {"q": q, "k": k, "v": v},
        offsets,
        results,
        wrt,
        options,
    )


def additive_attention_backward(
    q: Array,
    k: Array,
    v: Array,
    w: ArrayLike,
    out: Array,
    state: Array,
    d_out: Array,
    *,
    d_lse: Array | None = None,
    wrt: Collection[str] | None = None,
    **options: Any,
) -> Gradients:
    """The gradients of `additive_attention`. See `attention_backward`."""
    results = {"out": out, "state": state, "d_out": d_out, "d_lse": d_lse}
    return _gradients(
        "additive_attention_backward",
        AdditiveOptions,
        {"q": q, "k": k, "v": v},
        {"w": w},
        results,
        wrt,
        options,
    )
