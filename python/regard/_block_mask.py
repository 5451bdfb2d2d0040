"""Sparse patterns of attention. docs/long-context.md describes them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from regard import _arrays, _core
from regard._kinds import ArrayLike
from regard._scalars import integer, refuse_type, window_sides

Length = int | tuple[int, int]


def _lengths(function: str, length: Length) -> tuple[int, int]:
    queries, keys = (
        length if isinstance(length, (tuple, list)) and len(length) == 2 else (length, length)
    )
    return integer(function, "length", queries, 0), integer(function, "length", keys, 0)


def _views(function: str, name: str, value: ArrayLike) -> _core.Views:
    return _core.Views(_arrays.describe, function, {name: _arrays.adopt(function, name, value)})


class BlockMask:
    """Which keys each query sees, for `blocks=`. Make one with a class method, and use it again.

    It is exact to the token, and attention's time follows its blocks of 64 × 64 that are not empty.
    Masks combine with `&` and `|`. A `length` is a number, or (Lq, Lk): query i then stands at
    position i + Lk - Lq.
    """

    _words: NDArray[np.int64]
    _tensor: Any

    def __init__(self) -> None:
        raise TypeError("make a BlockMask with a class method, such as BlockMask.window")

    @classmethod
    def _of(cls, words: NDArray[np.int64]) -> Self:
        self = cls.__new__(cls)
        self._words = words
        self._tensor = None
        self._words_like(tensor="torch" in sys.modules)  # Now, outside any compiled code.
        return self

    def _words_like(self, tensor: bool) -> Any:
        if tensor and self._tensor is None:
            with sys.modules["torch"].inference_mode(False):  # Autograd may have to keep it.
                self._tensor = sys.modules["torch"].from_numpy(self._words)
        return self._tensor if tensor else self._words

    @classmethod
    def window(
        cls,
        length: Length,
        window: tuple[int | None, int | None],
        global_tokens: int | Iterable[int] = 0,
    ) -> Self:
        """Position p sees keys p - left to p + right, where None leaves a side open.

        Global tokens see all and are seen by all. Give their positions, or how many come first.
        """
        function = "BlockMask.window"
        lengths, sides = _lengths(function, length), window_sides(function, window)
        listed: Any = getattr(global_tokens, "tolist", lambda: global_tokens)()
        if not isinstance(listed, Iterable):
            listed = range(min(integer(function, "global_tokens", listed, 0), lengths[1]))
        tokens = [integer(function, "a global token", token) for token in listed]
        return cls._of(_core.masks.window(*lengths, *sides, tokens))

    @classmethod
    def strided(cls, length: Length, stride: int, width: int = 1) -> Self:
        """Tokens count in runs of `width`. A query sees its own run, and every `stride`-th from
        there. Only a `width` of 64 or more, or a long stride, leaves blocks empty."""
        function = "BlockMask.strided"
        sizes = integer(function, "stride", stride), integer(function, "width", width)
        return cls._of(_core.masks.strided(*_lengths(function, length), *sizes))

    @classmethod
    def prefix(cls, length: Length, prefix: int) -> Self:
        """Causal, but all see the first `prefix` keys."""
        function = "BlockMask.prefix"
        return cls._of(
            _core.masks.prefix(*_lengths(function, length), integer(function, "prefix", prefix))
        )

    @classmethod
    def documents(cls, ids: ArrayLike) -> Self:
        """A token sees those with its own id. `ids` has integers (L,) or (B, L)."""
        return cls._of(_core.masks.documents(_views("BlockMask.documents", "ids", ids)))

    @classmethod
    def from_blocks(cls, length: Length, blocks: ArrayLike, block_size: int = 64) -> Self:
        """`blocks` has a boolean for each square of `block_size` tokens: (rows, columns),
        (H, rows, columns) or (B, H, rows, columns)."""
        function = "BlockMask.from_blocks"
        arrays, size = (
            _views(function, "blocks", blocks),
            integer(function, "block_size", block_size),
        )
        return cls._of(_core.masks.from_blocks(*_lengths(function, length), arrays, size))

    @classmethod
    def from_predicate(cls, length: Length, predicate: Callable[[Any, Any], Any]) -> Self:
        """`predicate(p, j)` gets NumPy arrays of positions (n, 1) and key indices (1, m), a small
        part at a time, and returns the booleans that say which pairs are visible."""
        function = "BlockMask.from_predicate"
        queries, keys = _lengths(function, length)

        def part(query: int, key: int, rows: int, columns: int) -> bytes:
            positions = np.arange(rows)[:, None] + (query + keys - queries)
            visible = np.asarray(predicate(positions, np.arange(key, key + columns)[None]))
            if visible.dtype != bool:
                raise TypeError(f"{function}: the predicate gives {visible.dtype}, expected bool")
            if visible.ndim > 2:
                raise ValueError(
                    f"{function}: the predicate gives shape {visible.shape}, expected two axes. "
                    "Join masks for each head with BlockMask.stack, or give a batch's as mask="
                )
            return np.broadcast_to(visible, (rows, columns)).tobytes()

        return cls._of(_core.masks.from_predicate(queries, keys, part))

    @classmethod
    def stack(cls, heads: Iterable[BlockMask]) -> Self:
        """One mask for each head."""
        masks = list(heads)
        for mask in masks:
            if not isinstance(mask, BlockMask):
                refuse_type("BlockMask.stack", "an entry", mask, "a BlockMask")
        return cls._of(_core.masks.stack([mask._words for mask in masks]))

    def __and__(self, other: BlockMask) -> Self:
        if not isinstance(other, BlockMask):
            return NotImplemented
        return self._of(_core.masks.combine(self._words, other._words, True))

    def __or__(self, other: BlockMask) -> Self:
        if not isinstance(other, BlockMask):
            return NotImplemented
        return self._of(_core.masks.combine(self._words, other._words, False))

    @property
    def shape(self) -> tuple[int, ...]:
        """(B, H, Lq, Lk), where a B or H of 1 is shared."""
        shape: tuple[int, ...] = _core.masks.shape(self._words)
        return shape

    @functools.cached_property
    def density(self) -> float:
        """The share of the blocks that are not empty."""
        return float(_core.masks.density(self._words))

    def to_dense(self) -> NDArray[np.bool_]:
        dense = np.empty(self.shape, bool)
        _core.masks.read(self._words, _arrays.views(dense=dense))
        return dense

    def __repr__(self) -> str:
        return f"<BlockMask {self.shape}, {self.density:.1%} of blocks visible>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        return _unpickle, (1, self._words.astype("<i8").tobytes())


def _unpickle(version: int, words: bytes) -> BlockMask:
    """Pickles name this function, so it stays here. block_table.h describes the words."""
    if version != 1:
        raise ValueError(f"the pickled BlockMask has version {version}: it needs a newer Regard")
    return BlockMask._of(np.frombuffer(words, "<i8").astype(np.int64))
