"""What the page holds beyond the scores, within a budget of bytes, and the page itself."""

from __future__ import annotations

import base64
import importlib.resources
import itertools
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regard._inspection import AttentionStats, attention_weights
from regard._report.heads import ROLES, HeadSummary

_RESOLUTION = 128
_MAP_BYTES = 5_000_000
_DETAIL_BYTES = 6_000_000


def as_bytes(weights: Any) -> NDArray[np.uint8]:
    """On a square-root scale, which keeps the small ones apart."""
    return np.asarray(np.rint(255 * np.sqrt(np.minimum(np.asarray(weights), 1))), np.uint8)


def encoded(*arrays: NDArray[Any]) -> str:
    return base64.b64encode(b"".join(array.tobytes() for array in arrays)).decode()


def _leading(heads: list[HeadSummary]) -> list[int]:
    """The heads' indices: the best of each ranking, then the second best, and so on."""

    def ranking(score: str, role: str | None = None) -> list[int]:
        among = [
            at
            for at, head in enumerate(heads)
            if role in (None, head.role) and getattr(head, score) is not None
        ]
        return sorted(among, key=lambda at: -getattr(heads[at], score))

    rankings = [ranking("pair"), ranking("ablation"), *(ranking(s, r) for r, s in ROLES.items())]
    return [at for rank in itertools.zip_longest(*rankings) for at in rank if at is not None]


class Pictures:
    """Each head's pooled map, and the keys that each of its tokens reads most."""

    def __init__(self) -> None:
        self.length = 0
        self._maps: list[NDArray[Any]] = []
        self._details: list[tuple[NDArray[Any], NDArray[Any]]] = []

    @staticmethod
    def top_count(length: int) -> int:
        return min(length, 24 if length <= 256 else 8)

    def add(self, q: Any, k: Any, options: dict[str, Any], stats: AttentionStats) -> None:
        self.length = q.shape[1]
        pooled = attention_weights(q, k, resolution=_RESOLUTION, **options)
        self._maps += list(as_bytes(pooled))
        keys = np.asarray(stats.top_keys).clip(0).astype("<u2" if self.length <= 2**16 else "<u4")
        self._details += zip(keys, as_bytes(stats.top_weights), strict=True)

    def _small_maps(self) -> NDArray[Any]:
        """For a model with very many heads, neighbouring cells are joined."""
        maps = np.stack(self._maps)
        while maps.nbytes > _MAP_BYTES:
            starts = np.arange(0, maps.shape[1], 2)
            weights = np.add.reduceat(np.square(maps / np.float32(255)), starts, 2)
            rows = np.diff(starts, append=maps.shape[1])[:, None]
            maps = as_bytes(np.add.reduceat(weights, starts, 1) / rows)
        return maps

    def choose(self, heads: list[HeadSummary], chosen: list[tuple[int, int]]) -> dict[str, Any]:
        asked = [at for at, head in enumerate(heads) if (head.layer, head.head) in chosen]
        keys, weights = self._details[0]
        room = max(_DETAIL_BYTES // (keys.nbytes + weights.nbytes), len(asked), 1)
        kept = list(dict.fromkeys(asked + _leading(heads)))[:room]
        maps = self._small_maps()
        return {
            "resolution": maps.shape[1],
            "maps": encoded(maps),
            "top": keys.shape[1],
            "keyBytes": keys.itemsize,
            "details": {at: encoded(*self._details[at]) for at in kept},
            "first": kept[0],
            "roles": ROLES,
        }


def render(data: dict[str, Any]) -> str:
    def part(name: str) -> str:
        return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")

    # Without "<", no text can end the element that holds it.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(map(part, ("figure.js", "page.js", "views.js")))
    return part("page.html").format(style=part("page.css"), script=script, data=embedded)
