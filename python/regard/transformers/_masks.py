"""Transformers' masks in a form that is linear in the length."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from regard._torch import gpu

configs_that_need_masks: set[type] = set()
"""Of models that do not support "sdpa", whose layers may not know whether they are causal, and of
those that treat that name apart."""


class Pattern(NamedTuple):
    """Query i sees key j if i + offset - left <= j <= i + offset + right. None is an open side."""

    left: int | None = None
    right: int | None = None
    offset: int = 0

    def narrowed(self, left: int | None, right: int | None) -> Pattern:
        def tighter(*sides: int | None) -> int | None:
            return min((side for side in sides if side is not None), default=None)

        return self._replace(left=tighter(self.left, left), right=tighter(self.right, right))


class CompactMask(Tensor):
    """A boolean (B, 1, Lq, Lk) mask, held as its pattern and one row for each sequence.

    The rows, (B, 1, 1, Lk), say which keys are kept, or if they hold integers, which packed
    sequence each token is in.
    A model that computes with its mask gets the dense one, made on first use.
    """

    pattern: Pattern
    row: Tensor
    _dense: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, pattern: Pattern, row: Tensor, queries: int) -> CompactMask:
        shape = row.shape[0], 1, queries, row.shape[3]
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=row.device)
        mask.pattern, mask.row, mask._dense = pattern, row, None

        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"CompactMask({tuple(self.shape)}, {self.pattern})"

    @property
    def is_compact(self) -> bool:
        """False once the dense mask exists, since the model may have changed that."""
        return self._dense is None

    @property
    def is_packed(self) -> bool:
        return self.row.dtype is not torch.bool

    @functools.cached_property
    def offsets(self) -> Tensor:
        """The bounds of the packed sequences, among all B·L tokens."""
        starts = torch.nn.functional.pad(self.row.diff() != 0, (1, 0), value=True).flatten()
        return torch.nn.functional.pad(starts.nonzero().flatten(), (0, 1), value=starts.numel())

    def dense(self) -> Tensor:
        if self._dense is None:
            left, right, offset = self.pattern
            visible = self.row == self.row.mT if self.is_packed else self.row
            visible = visible.expand(self.shape).clone(memory_format=torch.contiguous_format)
            if left is not None:
                visible.triu_(offset - left)
            self._dense = visible if right is None else visible.tril_(offset + right)
        return self._dense

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Checkpointing detaches it.
        if function is torch.ops.aten.detach.default and args[0].is_compact:
            return cls(args[0].pattern, args[0].row, args[0].shape[2])
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)

    # These three bypass the dispatcher.
    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.dense().clone()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    def tolist(self) -> Any:
        return self.dense().tolist()

    # With these two, a compiled model can take the mask as an input.
    def __tensor_flatten__(self) -> tuple[list[str], Pattern]:
        return ["row"], self.pattern

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], pattern: Pattern, shape: Any, _strides: Any
    ) -> CompactMask:
        return CompactMask(pattern, inner["row"], shape[2])


def _made_by(function: Any, factory: str, *arguments: Any) -> dict[str, Any] | None:
    """The variables of `function`, if this function of Transformers made it."""
    make = getattr(masking_utils, factory, None)
    if make is None or getattr(function, "__code__", None) is not make(*arguments).__code__:
        return None
    cells = (cell.cell_contents for cell in function.__closure__)
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def _recognise(function: Callable[..., Any]) -> tuple[Pattern, Tensor | None] | None:
    """The pattern and the packed sequences' ids, or None if any part of the mask is unknown."""
    pattern, ids, remapped = Pattern(), None, False
    parts = [function]
    while parts:
        part = parts.pop()
        if part is masking_utils.causal_mask_function:
            pattern = pattern.narrowed(None, 0)
        elif found := _made_by(part, "and_masks"):
            parts += found["mask_functions"]
        elif (found := _made_by(part, "sliding_window_overlay", 1)) and found["sliding_window"] > 0:
            pattern = pattern.narrowed(found["sliding_window"] - 1, None)
        elif (found := _made_by(part, "sliding_window_bidirectional_overlay", 1)) and found[
            "sliding_window"
        ] >= 0:
            pattern = pattern.narrowed(found["sliding_window"], found["sliding_window"])
        elif ids is None and (found := _made_by(part, "packed_sequence_mask_function", None)):
            ids = found["packed_sequence_mask"]
        elif found := _made_by(part, "remap_positions_for_packed_sequence", None, None):
            parts.append(found["mask_function"])  # Within a packed sequence it changes no distance.
            remapped = True
        elif part is not masking_utils.bidirectional_mask_function:
            return None
    return None if remapped and ids is None else (pattern, ids)


def _compact(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    device: Any = "cpu",
    **_: Any,
) -> Tensor | None:
    """None where Transformers' own mask has to serve, or is as small."""
    ours = ("cpu", "cuda") if gpu.is_chosen() else ("cpu",)
    if is_tracing() or q_length <= 1 or torch.device(device).type not in ours:
        return None
    recognised = _recognise(mask_function)
    if recognised is None or (isinstance(q_offset, Tensor) and q_offset.numel() != 1):
        return None
    pattern, ids = recognised[0]._replace(offset=int(q_offset) - int(kv_offset)), recognised[1]
    if ids is not None:
        whole = attention_mask is None and ids.shape == (batch_size, q_length) == (
            batch_size,
            kv_length,
        )
        runs = whole and pattern.offset == 0 and bool((ids.diff() >= 0).all())
        return CompactMask(pattern, ids.long()[:, None, None], q_length) if runs else None
    if attention_mask is None:
        kept = torch.ones(1, kv_length, dtype=torch.bool, device=device)
    elif attention_mask.dim() == 2:
        padded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        kept = padded[:batch_size, kv_offset : kv_offset + kv_length].to(torch.bool, copy=True)
    else:
        return None
    return CompactMask(pattern, kept.expand(batch_size, -1)[:, None, None], q_length)


def make_mask(**arguments: Any) -> Tensor | None:
    """Stands for the same mask as `sdpa_mask`, and like that gives None for the plainest."""
    if type(arguments.get("config")) in configs_that_need_masks:
        arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask = _compact(**arguments)
    if not isinstance(mask, CompactMask):
        dense: Tensor | None = masking_utils.sdpa_mask(**arguments)
        return dense
    if not mask.is_packed and mask.pattern.left is None and mask.row.all():
        if mask.pattern.right is None and arguments.get("allow_is_bidirectional_skip"):
            return None
        square = mask.pattern == Pattern(right=0) and mask.shape[2] == mask.shape[3]
        if square and arguments.get("allow_is_causal_skip", True):
            return None
    return mask
