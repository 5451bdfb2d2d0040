"""PyTorch's `flex_attention` and `create_block_mask`, with no compiler."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regard import _core
from regard._scalars import integer
from regard._torch.calls import is_functional, is_transformed
from regard._torch.flex.attention import attend
from regard._torch.flex.graph import UnsupportedError
from regard._torch.flex.masks import listed_blocks
from regard.torch._handing_on import count_handed_on, reason_to_hand_on

Modifier = Callable[..., Any]

originals: dict[str, Modifier] = {}
"""PyTorch's own functions, once `patch` has taken their places."""


def pytorch_flex() -> Any:
    import torch.nn.attention.flex_attention  # It takes seconds.

    return torch.nn.attention.flex_attention


def _own(name: str) -> Modifier:
    return originals.get(name) or getattr(pytorch_flex(), name)


def _call(function: Modifier, *arguments: Any) -> Any:
    """None if that would break a graph that must stay whole."""
    if not torch.compiler.is_compiling():
        return function(*arguments)
    from regard._torch.flex import compiling

    return (
        None if compiling.needs_one_graph() else compiling.outside_the_graph(function, *arguments)
    )


def _check(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> None:
    shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
    if any(x.dim() != 4 or x.shape[0] not in (1, q.shape[0]) for x in (q, k, v)):
        raise ValueError(
            f"flex_attention: query, key and value have shapes {shapes}, expected (B, H, L, D) "
            "with the query's B, or 1"
        )
    if not enable_gqa and q.shape[1] != k.shape[1]:
        raise ValueError(
            f"flex_attention: query and key have {q.shape[1]} and {k.shape[1]} heads, "
            "expected the same, or enable_gqa=True"
        )


def _try_to_attend(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool, *rest: Any) -> Any:
    """The results, or a reason to hand the call on."""
    if is_functional() or is_transformed():
        return "flex_attention under torch.func, forward mode or a tracer"
    _check(q, k, v, enable_gqa)
    if max(q.shape[-1], v.shape[-1]) > _core.max_head_dim:
        return "rank or head size out of range"
    return attend(q, k, v, *rest)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Modifier | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention` on Regard's kernel, with gradients.

    `block_mask` is PyTorch's. An operation that Regard lacks is a NotImplementedError that names
    it. `kernel_options` only tune PyTorch's kernels, and are ignored.
    """
    if return_lse and return_aux is not None:
        raise ValueError("flex_attention: return_lse is given with return_aux, expected only one")
    results = (
        reason_to_hand_on((query, key, value)) if query.is_cpu else f"device {query.device.type}"
    )
    if results is None:
        results = _call(_try_to_attend, query, key, value, enable_gqa, score_mod, block_mask, scale)
    if not isinstance(results, tuple):
        count_handed_on(str(results))
        given = (query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse)
        return _own("flex_attention")(*given, kernel_options, return_aux=return_aux)
    out, lse, largest = results
    if return_aux is None:
        return (out, lse) if return_lse else out
    return out, pytorch_flex().AuxOutput(
        lse=lse if return_aux.lse else None, max_scores=largest if return_aux.max_scores else None
    )


def _block_mask(mask_mod: Modifier, sizes: Any, block: Any, separate_full: bool) -> Any:
    function = "create_block_mask"
    shape = [
        integer(function, name, 1 if size is None else size, 0, 2**31 - 1)
        for name, size in zip(("B", "H", "Q_LEN", "KV_LEN"), sizes, strict=True)
    ]
    sides = block if isinstance(block, (tuple, list)) else (block, block)
    block = tuple(integer(function, "BLOCK_SIZE", side, 1, 2**31 - 1) for side in sides)
    return pytorch_flex().BlockMask.from_kv_blocks(
        *listed_blocks(mask_mod, shape, block, separate_full),
        BLOCK_SIZE=block,
        mask_mod=mask_mod,
        seq_lengths=tuple(shape[2:]),
    )


def create_block_mask(
    mask_mod: Modifier,
    B: int | None,  # noqa: N803
    H: int | None,  # noqa: N803
    Q_LEN: int,  # noqa: N803
    KV_LEN: int,  # noqa: N803
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,  # noqa: N803
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> Any:
    """PyTorch's function of this name, which gives PyTorch's BlockMask, without the dense mask."""
    sizes = B, H, Q_LEN, KV_LEN
    place = (
        torch.accelerator.current_accelerator(check_available=True) if device is None else device
    )
    if torch.device(place or "cpu").type == "cpu" and not compute_dq_write_order:
        mask = _call(_block_mask, mask_mod, sizes, BLOCK_SIZE, separate_full_blocks)
        if mask is not None:
            return mask
    later = separate_full_blocks, compute_dq_write_order, dq_kv_order  # Older releases lack them.
    return _own("create_block_mask")(
        mask_mod,
        *sizes,
        device,
        BLOCK_SIZE,
        _compile,
        *(() if later == (True, False, True) else later),
    )


def lenient(function: Modifier) -> Modifier:
    """For `patch`, under which a function that Regard cannot trace goes on running on PyTorch."""
    name = function.__name__
    originals.setdefault(name, getattr(pytorch_flex(), name))

    @functools.wraps(function)
    def patched(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except UnsupportedError:
            if name == "flex_attention":
                count_handed_on("a score_mod or mask_mod that Regard cannot trace")
            return originals[name](*arguments, **options)

    return patched
