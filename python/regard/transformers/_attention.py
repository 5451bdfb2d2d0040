"""The function that a model's attention layers call."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from regard._request import make_request, run
from regard._skipping import SkipReport
from regard._torch import direct
from regard._torch.calls import is_functional
from regard._torch.weights import weights_of
from regard.torch._handing_on import count_handed_on, reason_to_hand_on
from regard.torch._modes import MODE_REASON, is_intercepted
from regard.transformers._latent import Unexpanded, latent_of
from regard.transformers._masks import CompactMask, Pattern
from regard.transformers._weights import wants_weights

watcher: ContextVar[Callable[..., Any] | None] = ContextVar("watcher", default=None)
"""Is given each call's module, q, k, v, output and options. It may return another output."""


_skipping: ContextVar[dict[str, Any] | None] = ContextVar("skipping", default=None)


@contextlib.contextmanager
def tolerance(epsilon: float) -> Iterator[SkipReport]:
    """Within this block and thread, models on the back end attend with this `tolerance`.

    It gives a report of what they skipped. Compiled models stay exact.
    """
    report = SkipReport()
    token = _skipping.set({"tolerance": epsilon, "report": report})
    try:
        yield report
    finally:
        _skipping.reset(token)


def _refuse_unsupported(module: torch.nn.Module, options: dict[str, Any]) -> None:
    for selection in ("indices", "block_indices"):
        if options.get(selection) is not None:
            raise ValueError(
                f'{type(module).__name__} selects keys by `{selection}`, which "regard" does not '
                'support: load the model with attn_implementation="sdpa" or "eager"'
            )
    if type(options.get("cache")).__name__ == "PagedAttentionCache":
        raise ValueError('"regard" does not support continuous batching: use `generate`')


def _given_offsets(
    query: Tensor, key: Tensor, causal: bool, options: dict[str, Any]
) -> dict[str, Tensor] | None:
    """Those of a flattened batch, as Transformers gives them to FlashAttention."""
    queries, keys = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if queries is None or keys is None:
        return None
    if torch.compiler.is_compiling():
        return _offsets_outside_the_graph(query, key, causal, options)
    if len(query) != 1 or query.shape[2] != queries[-1] or key.shape[2] != keys[-1]:
        if causal and query.shape[2] == key.shape[2]:
            raise ValueError(
                f'"regard" was given cu_seq_lens_q that end at {int(queries[-1])} for a batch of '
                f"{len(query)} × {query.shape[2]} tokens, expected one row that they cover"
            )
        return None  # They are meant for another of the model's layers.
    return {"q_offsets": queries, "k_offsets": keys}


# Whether they are for this layer depends on their values.
_offsets_outside_the_graph: Callable[..., dict[str, Tensor] | None] = torch.compiler.disable(  # type: ignore[no-untyped-call]
    _given_offsets, reason="Regard reads the values of cu_seq_lens_q"
)


def _hand_on(reason: str, module: torch.nn.Module, *arguments: Any, **options: Any) -> Tensor:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "sinks")):
        raise ValueError(
            f"Regard's kernel cannot take this call ({reason}), and PyTorch's has no softcap "
            'or sinks: load the model with attn_implementation="eager"'
        )
    count_handed_on(reason)
    dense = [x.dense() if isinstance(x, CompactMask) else x for x in arguments]
    out: Tensor = sdpa_attention_forward(module, *dense, **options)[0]
    return out


def _read_mask(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> tuple[Pattern, Tensor | None, dict[str, Tensor] | None]:
    """Its pattern, what is left of it as a tensor, and the offsets if sequences are packed."""
    biased = options.get("position_bias") is not None
    if isinstance(mask, CompactMask):
        fits = mask.is_compact and mask.shape[2:] == (query.shape[2], key.shape[2])
        if not fits or (mask.is_packed and biased):
            return Pattern(), mask.dense(), None
        if mask.is_packed:
            return (
                mask.pattern,
                None,
                dict.fromkeys(("q_offsets", "k_offsets"), mask.offsets),
            )
        pattern, kept = mask.pattern, mask.row
    elif mask is None:
        # Transformers leaves a causal mask out only where PyTorch's top-left alignment is right, or
        # where a single query sees every key.
        causal = options.get("is_causal")
        causal = query.shape[2] > 1 and (
            getattr(module, "is_causal", True) if causal is None else causal
        )
        pattern, kept = Pattern(right=0 if causal else None), None
    else:
        return Pattern(), mask, None
    offsets = _given_offsets(query, key, pattern.right == 0, options)
    if offsets is None:
        return pattern, kept, None
    if biased or (kept is not None and not kept.all()):
        raise ValueError(
            '"regard" cannot combine cu_seq_lens_q with padding or a position bias: leave the '
            "padding out, or give a 4-D mask"
        )
    return pattern, None, offsets


# These rule out latent rows: the rotary scores are a bias, which comes after a softcap, and which
# packed sequences do not take.
_NOT_LATENT = ("softcap", "position_bias", "cu_seq_lens_q")


def _attend_latent(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    latent = latent_of(key, value)
    if (
        latent is None
        or not latent.pays(query.shape[2])
        or any(options.get(name) is not None for name in _NOT_LATENT)
        or watcher.get()
        or _skipping.get()
        or is_intercepted()
        or reason_to_hand_on((query,))
    ):
        key, value = (x.dense() if isinstance(x, Unexpanded) else x for x in (key, value))
        return attend(module, query, key, value, mask, dropout, scale, **options)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    absorbed, bias = latent.absorb(query, scale)
    options = options | {"position_bias": bias}
    out, weights = attend(
        module, absorbed, latent.rows, latent.rows, mask, dropout, scale, **options
    )
    return latent.project(out), None if weights is None else weights.to(query.dtype)


_weights_outside_the_graph: Callable[..., Tensor] = torch.compiler.disable(  # type: ignore[no-untyped-call]
    weights_of, reason="Regard's weights are no operator"
)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """(B, H, L, D) in, and (B, L, H, Dv) out, with the weights if the model wants them."""
    if isinstance(key, Unexpanded) or isinstance(value, Unexpanded):
        return _attend_latent(module, query, key, value, attention_mask, dropout, scaling, kwargs)
    _refuse_unsupported(module, kwargs)
    bias, softcap = kwargs.get("position_bias"), kwargs.get("softcap")
    sinks = kwargs.get("s_aux", kwargs.get("sinks"))
    (left, right, offset), mask, offsets = _read_mask(module, query, key, attention_mask, kwargs)
    if mask is not None and mask.is_floating_point():
        bias, mask = mask if bias is None else bias + mask, None
    arrays = query, key, value, mask, bias
    watch, skipping = (
        (None, None) if torch.compiler.is_compiling() else (watcher.get(), _skipping.get())
    )
    options = {"scale": scaling, "window": (left, right), "softcap": softcap, "sinks": sinks}
    dense = {**options, "query_offset": offset, "mask": mask, "bias": bias}
    weights = None
    if wants_weights(kwargs):
        if offsets is not None or not query.is_cpu or is_functional():
            raise ValueError(
                '"regard" gives no weights for packed sequences, on a GPU or under torch.func: for '
                'output_attentions=True, load the model with attn_implementation="eager"'
            )
        weights = _weights_outside_the_graph(query, key, dense)
    # A mode gets the calls that PyTorch's attention can take.
    intercepted = (
        is_intercepted() and not (watch or skipping or offsets or softcap) and sinks is None
    )
    if offsets is None and not (dropout or watch or skipping or intercepted):
        out = direct.attend(query, key, value, dense, None, True)
        if out is not None:
            return out, weights
    reason = MODE_REASON if intercepted else reason_to_hand_on((*arrays, sinks))
    if watch is not None and (reason is not None or offsets is not None):
        raise ValueError(f"inspect: cannot read this attention: {reason or 'packed sequences'}")
    if reason is not None:
        return _hand_on(
            reason, module, query, key, value, attention_mask, dropout, scaling, **kwargs
        ), weights

    others = {"dropout": dropout, **(skipping or {})}
    inputs = {"q": query, "k": key, "v": value}
    if offsets is not None:
        tokens = {name: x.transpose(1, 2).flatten(0, 1) for name, x in inputs.items()}
        packed = run(make_request("attention_varlen", tokens, offsets, **others, **options))
        return packed.unflatten(0, (query.shape[0], -1)), None
    request = make_request("attention", inputs, {}, **others, **dense)
    request.heads_inner = True
    result = run(request).transpose(1, 2)
    if watch is not None:
        replaced = watch(module, query, key, value, result, dense)
        result = result if replaced is None else replaced
    return result, weights
