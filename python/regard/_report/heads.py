"""A head's scores, and the role that follows from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regard._inspection import AttentionStats, attention_stats

_NEAR = 4
_PATTERNS = ("induction", "duplicate_token", "previous_token", "next_token")
_PATTERN_SHARE = 0.35
_MOST = 0.5
_EVEN_SPREAD = 0.75
_FAR_REACH = 0.5
_HIDING_BIAS = -1e4

ROLES = {
    "induction": "induction",
    "duplicate token": "duplicate_token",
    "previous token": "previous_token",
    "next token": "next_token",
    "local": "local",
    "long range": "reach",
    "first token or separator": "first_or_separator",
    "diffuse": "spread",
}
"""Each with the score that ranks its heads."""


@dataclass(frozen=True, kw_only=True)
class HeadSummary:
    """Means over the queries. docs/inspection.md defines each score."""

    layer: int
    head: int
    role: str
    entropy: float
    mean_distance: float
    previous_token: float
    next_token: float
    local: float
    first_or_separator: float
    spread: float
    reach: float
    duplicate_token: float | None = None
    induction: float | None = None
    pair: float | None = None
    ablation: float | None = None


def role_of(scores: dict[str, Any]) -> str:
    pattern = max(_PATTERNS, key=lambda name: scores.get(name) or 0)
    if (scores.get(pattern) or 0) >= _PATTERN_SHARE:
        return pattern.replace("_", " ")
    if scores["first_or_separator"] >= _MOST:
        return "first token or separator"
    if scores["local"] >= _MOST and scores["spread"] < 0.95:  # In a short text every key is near.
        return "local"
    return (
        "long range"
        if scores["spread"] < _EVEN_SPREAD and scores["reach"] >= _FAR_REACH
        else "diffuse"
    )


def _mean(values: Any) -> NDArray[np.float64]:
    """Over the queries but the first, which under a causal mask has no choice."""
    result: NDArray[np.float64] = np.asarray(values, np.float64)[:, 1:].mean(1)
    return result


def visible_keys(options: dict[str, Any]) -> Any:
    """What a dense mask allows, or None. Transformers also hides keys by a huge negative bias."""
    mask, bias = options.get("mask"), options.get("bias")
    if bias is None or (allowed := bias > _HIDING_BIAS).all():
        return mask
    return allowed if mask is None else mask & allowed


def is_causal(options: dict[str, Any]) -> bool:
    visible = visible_keys(options)
    return bool(
        options.get("causal")
        or options.get("window", (None, None))[1] == 0
        or (visible is not None and visible.shape[-2] > 1 and not visible.triu(1).any())
    )


def text_scores(
    q: Any, k: Any, options: dict[str, Any], separators: list[int], top_k: int
) -> tuple[dict[str, NDArray[Any]], AttentionStats]:
    """For q (H, L, D), each score has a value for each head."""
    length = q.shape[1]
    positions = np.arange(length)[:, None]
    ends = [0, length - 1] if length - 1 in separators else [0]
    near = positions + np.arange(-_NEAR, _NEAR + 1)
    targets = np.concatenate([near, np.broadcast_to(ends, (length, len(ends)))], 1)
    stats = attention_stats(q, k, top_k=top_k, targets=targets, **options)
    masks = {
        name: options[name] for name in ("causal", "window", "query_offset") if name in options
    }
    visible = visible_keys(options)
    own = slice(1 if visible is None else None)
    even = attention_stats(q[own, :, :1], k[own, :, :1], top_k=0, scale=0.0, mask=visible, **masks)

    on_near, on_ends = np.split(np.asarray(stats.target_weights), [near.shape[1]], 2)
    inner = [at for at in separators if at not in ends]
    resting = _mean(on_ends).sum(1)
    rest = np.maximum(1 - resting, 1e-3)  # Many heads park their spare weight on the ends.
    entropy, distance = _mean(stats.entropy), _mean(stats.mean_distance)
    inner_distance = distance - _mean(on_ends * abs(positions - ends)).sum(1)
    return {
        "entropy": entropy,
        "mean_distance": distance,
        "previous_token": _mean(on_near)[:, _NEAR - 1],
        "next_token": _mean(on_near)[:, _NEAR + 1],
        "local": _mean(on_near * ~np.isin(near, ends)).sum(1) / rest,
        "first_or_separator": resting + np.asarray(stats.received)[:, inner].sum(1) / length,
        "spread": entropy / _mean(even.entropy).clip(1e-9),
        "reach": inner_distance.clip(0) / rest / _mean(even.mean_distance).clip(1e-9),
    }, stats


def repeat_scores(q: Any, k: Any, options: dict[str, Any], second: range) -> NDArray[np.float64]:
    """(H, 2): the weight from the `second` copy of some tokens on each one's first copy, and on the
    token after that."""
    targets = np.arange(q.shape[1])[:, None] - len(second) + np.arange(2)
    weights = attention_stats(q, k, top_k=0, targets=targets, **options).target_weights
    return _mean(np.asarray(weights)[:, second.start : second.stop])
