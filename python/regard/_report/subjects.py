"""The two kinds of model that can be inspected, in one form."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from regard import _arrays, _core

if TYPE_CHECKING:
    from regard._model.model import Model

Observer = Callable[[int, Any, Any, dict[str, Any]], None]
"""Gets each layer's number, q (H, L, D) and k in turn, and the options of its attention."""

NO_HEAD = (-1, 0)


class Subject(Protocol):
    name: str
    window: int
    generates: bool
    tokenizer: Any
    """A `tokenizers.Tokenizer` that neither pads nor cuts."""

    def observe(self, ids: Any, observer: Observer) -> None: ...

    def measure(self, ids: Any, silenced: tuple[int, int]) -> float | NDArray[Any]:
        """The loss if it generates, and otherwise the embedding, without one (layer, head)."""


class NativeSubject:
    def __init__(self, model: Model) -> None:
        self._model = model
        quantization = model.info.quantization
        self.name = f"{model._name} in {quantization}" if quantization else model._name
        self.window = model.info.max_length
        self.generates = model.info.generates and not model.info.has_encoder
        if model.info.has_encoder:
            self.name += " (its encoder)"
        self.tokenizer = model._tokens.plain

    def _embedding(self, ids: Any, silenced: tuple[int, int], observe: Any) -> NDArray[Any]:
        out = np.empty(self._model._model.info().whole_embedding_width, np.float32)
        arrays = _arrays.views(ids=np.array(ids, np.int64), out=out)
        _core.probe_embedding(self._model._model, arrays, *silenced, observe)
        return out

    def observe(self, ids: Any, observer: Observer) -> None:
        layers = itertools.count()

        def observe(q: Any, k: Any, *values: Any) -> None:
            names = "scale", "causal", "window", "relative_bias"
            observer(next(layers), q, k, dict(zip(names, values, strict=True)))

        self._embedding(ids, NO_HEAD, observe)

    def measure(self, ids: Any, silenced: tuple[int, int]) -> float | NDArray[Any]:
        if not self.generates:
            return self._embedding(ids, silenced, None)
        arrays = _arrays.views(ids=np.array(ids, np.int64))
        return _core.probe_loss(self._model._model, arrays, *silenced)
