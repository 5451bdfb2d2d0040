"""The shapes that are timed, and their inputs."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from regard import _arrays
from regard._kinds import DTYPE_NUMBERS


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    heads: int
    kv_heads: int
    query_len: int
    key_len: int
    head_dim: int
    causal: bool = False
    window: int | None = None
    """Each query sees this many keys, ending with its own."""
    padded: bool = False
    """Key lengths rise evenly to `key_len` over the batch, and are given as a dense mask."""
    group: Literal["prefill", "masked", "decoding", "training", "dropout", "additive", "custom"] = (
        "prefill"
    )
    backward: bool = False
    """Whether the backward pass is timed with the forward."""
    dropout: float = 0.0

    @property
    def key_lengths(self) -> NDArray[np.int64]:
        if not self.padded:
            return np.full(self.batch, self.key_len)
        return np.arange(1, self.batch + 1) * self.key_len // self.batch

    def key_range(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each query's first key and the one after its last, both (batch, query_len)."""
        after = np.arange(self.query_len) + self.key_len - self.query_len + 1
        begin = np.maximum(after - self.window, 0) if self.window else np.zeros_like(after)
        end = np.maximum(after, 0) if self.causal else np.full_like(after, self.key_len)
        end = np.minimum(end, self.key_lengths[:, None])
        return np.minimum(begin, end), end

    @property
    def needs_dense_mask(self) -> bool:
        """A peer's causal flag is aligned to the top left, which is right only for a square."""
        return bool(self.padded or self.window or (self.causal and self.query_len != self.key_len))

    def dense_mask(self) -> NDArray[np.bool_]:
        """(batch or 1, 1, query_len, key_len)"""
        rows = slice(None) if self.padded else slice(1)
        begin, end = (bound[rows, None, :, None] for bound in self.key_range())
        keys = np.arange(self.key_len)
        return (keys >= begin) & (keys < end)

    @property
    def flop(self) -> float:
        """Counts visible pairs only."""
        begin, end = self.key_range()
        return (
            (14.0 if self.backward else 4.0)
            * self.heads
            * self.head_dim
            * float((end - begin).sum())
        )

    @property
    def memory_bound(self) -> bool:
        return self.query_len <= 8 and not self.backward

    @property
    def additive_weights(self) -> NDArray[Any] | None:
        if self.group != "additive":
            return None
        return np.random.default_rng(1).standard_normal(self.head_dim, np.float32) / 8

    def inputs(self, dtype: str) -> list[NDArray[Any]]:
        """q, k, v and the output's gradient: the same on every run."""
        generator = np.random.default_rng(0)
        queries = (self.batch, self.heads, self.query_len, self.head_dim)
        keys = (self.batch, self.kv_heads, self.key_len, self.head_dim)
        return [
            generator.standard_normal(shape, np.float32).astype(
                _arrays.numpy_type(DTYPE_NUMBERS[dtype])
            )
            for shape in (queries, keys, keys, queries)
        ]


_FORWARD = (
    Workload("short", 32, 12, 12, 64, 64, 32),
    Workload("vit", 8, 12, 12, 197, 197, 64),
    Workload("bert", 8, 12, 12, 512, 512, 64),
    Workload("whisper", 1, 12, 12, 1500, 1500, 64),
    Workload("gpt2", 4, 12, 12, 1024, 1024, 64, causal=True),
    Workload("llama", 1, 32, 8, 2048, 2048, 128, causal=True),
    Workload("long", 1, 4, 1, 8192, 8192, 128, causal=True),
    Workload("padded", 8, 12, 12, 512, 512, 64, padded=True, group="masked"),
    Workload("window", 1, 4, 1, 8192, 8192, 128, causal=True, window=512, group="masked"),
    Workload("decode", 1, 32, 8, 1, 32768, 128, group="decoding"),
    Workload("decode-mqa", 1, 8, 1, 1, 32768, 128, group="decoding"),
    Workload("decode-batch", 16, 32, 8, 1, 2048, 128, group="decoding"),
    Workload("decode-small", 1, 12, 12, 1, 256, 64, group="decoding"),
    Workload("speculate", 1, 32, 8, 5, 8192, 128, causal=True, group="decoding"),
)

_TRAINED = [work for work in _FORWARD if work.name in ("short", "bert", "gpt2", "long")]

WORKLOADS = (
    *_FORWARD,
    *(
        replace(work, name=f"train-{work.name}", group="training", backward=True)
        for work in _TRAINED
    ),
    *(
        replace(work, name=f"dropout-{work.name}", group="dropout", backward=True, dropout=0.1)
        for work in _TRAINED
    ),
    Workload("additive", 8, 1, 1, 512, 512, 64, group="additive"),
)
