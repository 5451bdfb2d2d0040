"""The short way into the library, for plain tensors that PyTorch need not see.

Each function gives the output, or None if the call has to take the general way.
"""

from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from regard import _core
from regard._torch.calls import call_counts
from regard._torch.tensors import executor_of


def _is_plain() -> bool:
    """It spells `is_transformed` out, since a small call would feel another frame."""
    return not (
        is_compiling()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
        or _is_any_autocast_enabled()
    )


def attend(
    q: object,
    k: object,
    v: object,
    options: dict[str, Any],
    defaults: dict[str, Any] | None = None,
    tokens_first: bool = False,
) -> Tensor | None:
    """`defaults` has the options that a public function takes. With `tokens_first` the output is
    (B, L, H, Dv)."""
    if not _is_plain():
        return None
    out: Tensor | None = _core.attend_directly(
        q, k, v, options, defaults, tokens_first, is_grad_enabled(), executor_of(get_num_threads())
    )
    if out is not None:
        call_counts["regard"] += 1
    return out


def attend_cache(
    cache: _core.KVCache,
    sequences: list[Any],
    q: object,
    layer: object,
    options: dict[str, Any],
    defaults: dict[str, Any],
) -> Tensor | None:
    if not _is_plain():
        return None
    out: Tensor | None = _core.attend_cache_directly(
        cache,
        sequences,
        q,
        layer,
        options,
        defaults,
        is_grad_enabled(),
        executor_of(get_num_threads()),
    )
    return out
