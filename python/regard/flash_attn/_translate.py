"""What all of flash_attn's functions have in common, in Regard's terms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from regard._request import make_request, run
from regard._scalars import refuse_type
from regard._torch import gpu


def require_device(function: str, q: Any) -> None:
    if isinstance(q, Tensor) and gpu.holds(q) and not gpu.is_chosen():
        raise ValueError(
            f"{function}: q is on the device {q.device}, expected the CPU. "
            "Set REGARD_CUDA=1 for Regard's GPU kernels, which have not run on real hardware yet"
        )


def require_ranks(function: str, layout: Sequence[str], **tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            refuse_type(function, name, x, "a torch tensor")
        fits = x.dim() == len(layout) and all(
            not axis.isdigit() or size == int(axis)
            for axis, size in zip(layout, x.shape, strict=True)
        )
        if not fits:
            raise ValueError(
                f"{function}: {name} has shape {tuple(x.shape)}, expected ({', '.join(layout)})"
            )


def to_options(
    keys: int,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """In flash_attn a side of the window is open if it is negative, or as long as the keys."""
    return {
        "scale": scale,
        "causal": bool(causal),
        "window": tuple(side if 0 <= side < keys else None for side in window_size),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes.detach() if isinstance(alibi_slopes, Tensor) else alibi_slopes,
    }


def flash_lse(lse: Tensor) -> Tensor:
    """It has no gradient, and is +inf for a row that sees no key."""
    return lse.detach().masked_fill(lse == -torch.inf, torch.inf).contiguous()


def attend(
    function: str, q: Tensor, k: Tensor, v: Tensor, want_lse: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """(B, L, H, D) in and out, with a log-sum-exp of (B, H, L)."""
    require_device(function, q)
    inputs = {"q": q.transpose(1, 2), "k": k.transpose(1, 2), "v": v.transpose(1, 2)}
    request = make_request(function, inputs, {}, return_lse=want_lse, **options)
    request.heads_inner = True
    out, lse = run(request) if want_lse else (run(request), None)
    return out.transpose(1, 2), lse
