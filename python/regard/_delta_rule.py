"""Linear attention by the gated delta rule. docs/linear-attention.md defines it."""

from __future__ import annotations

from typing import Any

from regard import _arrays
from regard._kinds import Array, ArrayLike
from regard._library import delta_forward
from regard._request import kind_of
from regard._scalars import flag, number


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    initial_state: Array | None = None,
    normalize: bool = False,
    offsets: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Attention through a state S of fixed size, in time linear in the length.

    For each token: S = exp(g)·S, then S += beta · k·(v - Sᵀk)ᵀ, and the output is scale · Sᵀq.

    Args:
        q: (B, L, Hk, D), like `k`. Value head h reads key head h // (H / Hk).
        v: (B, L, H, Dv).
        g: (B, L, H), the log of the decay.
        beta: (B, L, H), how strongly each token is written.
        scale: The default is 1/√D.
        initial_state: (B, H, D, Dv), as an earlier call returned it. The default is 0.
        normalize: Divides each query and key x by √(x·x + 1e-6) first.
        offsets: (N + 1,), to cut a batch of one into N sequences. States are then (N, H, D, Dv).

    Returns:
        The output, (B, L, H, Dv), and the state after the last token, in float32 or float64.
    """
    function = "gated_delta_rule"
    arrays: dict[str, Any] = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    if initial_state is not None:
        arrays["initial_state"] = initial_state
    kind = kind_of(function, arrays)
    if offsets is not None:
        arrays["offsets"] = kind.adopt(function, "offsets", offsets)
    factor = None if scale is None else number(function, "scale", scale)
    normalizes = flag(function, "normalize", normalize)
    if kind is _arrays:
        return delta_forward(kind, arrays, factor, normalizes)
    from regard._torch import delta_rule

    out, state = delta_rule.run(arrays, factor, normalizes)
    return out, state
