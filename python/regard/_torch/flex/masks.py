"""Between PyTorch's BlockMask, a mask_mod and Regard's BlockMask."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from regard import _core
from regard._block_mask import BlockMask
from regard._torch import tensors
from regard._torch.flex.tracing import trace

_PARTIAL, _FULL = 1, 2  # See BlockKind.


def _views(kinds: Tensor) -> _core.Views:
    return _core.Views(tensors.describe, "flex_attention", {"kinds": kinds})


def _grid(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [-(-length // size) for length, size in zip(shape[2:], block, strict=True)]


def listed_blocks(
    mask_mod: Callable[..., Any], shape: Sequence[int], block: Sequence[int], separate_full: bool
) -> list[Tensor]:
    """The counts and the indices of the partial blocks, and then those of the full ones."""
    traced = trace(mask_mod, shape, torch.bool)
    kinds = torch.zeros(*shape[:2], *_grid(shape, block), dtype=torch.int8, device="cpu")
    traced.program().classify_blocks(shape, block, _views(kinds), traced.wide, tensors.executor())
    return [
        listed.int()
        for chosen in ([kinds == _PARTIAL, kinds == _FULL] if separate_full else [kinds != 0])
        for listed in (chosen.sum(-1), chosen.argsort(dim=-1, descending=True, stable=True))
    ]


def _kinds(mask: Any, shape: Sequence[int]) -> Tensor:
    rows, columns = _grid(shape, mask.BLOCK_SIZE)
    kinds: Tensor = mask.kv_num_blocks.new_zeros(
        *mask.kv_num_blocks.shape, columns + 1, dtype=torch.int8
    )
    for kind, counts, indices in (
        (_PARTIAL, mask.kv_num_blocks, mask.kv_indices),
        (_FULL, mask.full_kv_num_blocks, mask.full_kv_indices),
    ):
        if counts is not None:
            unused = torch.arange(indices.shape[-1], device="cpu") >= counts[..., None]
            kinds.scatter_(-1, indices.long().clamp(max=columns).masked_fill(unused, columns), kind)
    return kinds[(None,) * (4 - kinds.dim())][..., :rows, :columns]


def to_blocks(mask: Any, shape: Sequence[int]) -> BlockMask:
    """It is made for each call, since the tensors that a mask_mod captures may have changed."""
    own = (1, 1, *mask.shape)[-4:]
    one_block = min(mask.BLOCK_SIZE) >= 1 << 30  # PyTorch's mask for any lengths.
    fits = all(size in (1, whole) for size, whole in zip(own[:2], shape, strict=False))
    if not fits or not (one_block or own[2:] == tuple(shape[2:])):
        raise ValueError(
            f"flex_attention: block_mask has shape {tuple(mask.shape)}, expected {tuple(shape)}, "
            "where the first two sizes may be 1"
        )
    traced = trace(mask.mask_mod, shape, torch.bool)
    leading = [
        shape[axis] if name in traced.inputs else own[axis]
        for axis, name in enumerate(("batch", "head"))
    ]
    words = traced.program().mask_from_blocks(
        (*leading, *shape[2:]), mask.BLOCK_SIZE, _views(_kinds(mask, shape)), traced.wide
    )
    return BlockMask._of(words)
