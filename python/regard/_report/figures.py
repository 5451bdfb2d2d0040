"""The data of the page's other figures: maps of heads, an alignment, weights on an image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regard._inspection import AttentionStats, attention_weights
from regard._report.heads import HeadSummary
from regard._report.page import as_bytes, encoded
from regard._report.subjects import Heads
from regard._scalars import text as checked_text

_ALIGNMENT_CELLS = (128, 512)
_ALIGNMENT_BYTES = 3_000_000
_IMAGE_SIDE = 512
_MOST_LEADING_TOKENS = 16


def head_maps(maps: Mapping[str, Any], heads: list[HeadSummary]) -> list[dict[str, Any]]:
    shape = max(x.layer for x in heads) + 1, max(x.head for x in heads) + 1
    figures = []
    for title, given in maps.items():
        checked_text("inspect", "a map's title", title)
        values = np.asarray(getattr(given, "heads", given), np.float64)
        if values.shape != shape:
            raise ValueError(
                f"inspect: the map {title!r} has shape {values.shape}, expected {shape}"
            )
        cells = [x if np.isfinite(x) else None for x in values.ravel().tolist()]
        figures.append({"title": title, "columns": shape[1], "values": cells})
    return figures


class Alignment:
    """Cross-attention: the mean over all heads, and as many heads as fit, the sharpest first."""

    def __init__(self) -> None:
        self.targets: list[str] = []
        self._heads: dict[str, NDArray[Any]] = {}
        self._sum: Any = 0
        self._sources = 0

    def add(self, heads: Heads) -> None:
        self._sources = heads.k.shape[1]
        weights = np.asarray(
            attention_weights(heads.q, heads.k, resolution=_ALIGNMENT_CELLS, **heads.options)
        )
        self._sum = self._sum + weights.sum(0)
        for head, levels in enumerate(as_bytes(weights)):
            self._heads[f"Layer {heads.layer}, head {head}"] = levels

    def data(self) -> dict[str, Any]:
        if not self._heads:
            raise ValueError("inspect: target is given, expected none without cross-attention")
        mean = as_bytes(self._sum / len(self._heads))
        ranked = sorted(self._heads, key=lambda name: -self._heads[name].max(1).mean())
        kept = set(ranked[: _ALIGNMENT_BYTES // mean.nbytes])
        views = {"Mean of all heads": mean} | {x: y for x, y in self._heads.items() if x in kept}
        return {
            "targets": self.targets,
            "sources": self._sources,
            "columns": mean.shape[1],
            "views": {name: encoded(levels) for name, levels in views.items()},
        }


class Overlay:
    """For each head, what the first token reads of an image, or all if none leads the patches."""

    def __init__(self, pixels: NDArray[Any], patch: int) -> None:
        self._grid = pixels.shape[1] // patch, pixels.shape[2] // patch
        covered = pixels[:, : self._grid[0] * patch, : self._grid[1] * patch]
        step = -(-max(covered.shape) // _IMAGE_SIDE)
        small = np.nan_to_num(covered[:, ::step, ::step]).mean(0)  # Grey, under the colours.
        # The model's normalisation is unknown, so the darkest value becomes black.
        levels = (small - small.min()) / max(np.ptp(small), 1e-9)
        self._image = np.rint(255 * levels).astype(np.uint8)
        self._maps: list[NDArray[Any]] = []
        self._leading = 0

    @classmethod
    def of(cls, inputs: Any, patch: int | None) -> Overlay | None:
        pixels = inputs.get("pixel_values") if isinstance(inputs, Mapping) else None
        if pixels is None or patch is None or pixels.ndim != 4 or pixels.shape[1] not in (1, 3):
            return None
        return cls(pixels[0].detach().float().numpy(), patch)

    def add(self, heads: Heads, stats: AttentionStats) -> None:
        length = heads.k.shape[1]
        self._leading = length - self._grid[0] * self._grid[1]
        if self._leading == 0:
            self._maps.append(as_bytes(np.asarray(stats.received) / length))
        elif 0 < self._leading <= _MOST_LEADING_TOKENS:
            first = attention_weights(heads.q, heads.k, rows=[0], **heads.options)
            self._maps.append(as_bytes(first[:, 0, self._leading :]))

    def data(self) -> dict[str, Any] | None:
        if not self._maps:
            return None
        return {
            "pixels": encoded(self._image),
            "width": self._image.shape[1],
            "grid": self._grid,
            "maps": encoded(*self._maps),
            "reader": "the first token" if self._leading else "the mean patch",
        }
