"""The short way into the library, for plain tensors that PyTorch need not see.

Each function gives the output, or None if the call has to take the general way.
"""

from typing import Any

from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from regard import _core
from regard._ops import call_counts, is_transformed
from regard._tensors import executor_of


def _is_plain() -> bool:
    return not (
        is_compiling()
        or forward_ad._current_level >= 0
        or is_transformed()
        or _is_any_autocast_enabled()
    )


def attend(
    arrays: tuple[Any, Any, Any, Any, Any],
    scale: object,
    causal: object,
    query_offset: int | None = None,
    left: int | None = None,
    right: int | None = None,
    tokens_first: bool = False,
) -> Tensor | None:
    """`arrays` are q, k, v, mask and bias."""
    if not _is_plain():
        return None
    out: Tensor | None = _core.attend_directly(
        arrays,
        scale,
        causal,
        query_offset,
        left,
        right,
        tokens_first,
        is_grad_enabled(),
        executor_of(get_num_threads()),
    )
    if out is not None:
        call_counts["regard"] += 1
    return out


def attend_cache(
    cache: _core.KVCache,
    sequences: list[Any],
    q: object,
    layer: object,
    scale: object,
    causal: object,
) -> Tensor | None:
    if not _is_plain():
        return None
    out: Tensor | None = _core.attend_cache_directly(
        cache, sequences, q, layer, scale, causal, is_grad_enabled(), executor_of(get_num_threads())
    )
    return out
