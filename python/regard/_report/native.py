"""A `regard.Model` as a Subject."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regard import _arrays, _core
from regard._model.model import Model
from regard._report.passage import pieces_of
from regard._report.subjects import Edit, Heads, Observer


def _ids(ids: Any) -> NDArray[Any]:
    return np.array(ids, np.int64)


def _showing(observer: Observer) -> Any:
    def hook(layer: int, *given: Any) -> None:
        q, k, v, out = (x.swapaxes(0, 1) for x in given[:4])
        observer(Heads(layer, q, k, v, out, given[4]))

    return hook


class NativeRun:
    def __init__(self, model: Model, texts: list[list[int]]) -> None:
        self._model = model
        self._ids = _ids(list(itertools.chain(*texts)))
        self._offsets = _ids([0, *itertools.accumulate(map(len, texts))])
        self.starts, self.rows = self._offsets[:-1].tolist(), len(self._ids)
        self._states: dict[int, NDArray[Any]] = {}

    def logits(self, edit: Edit, start: int | None = None, whole: bool = False) -> NDArray[Any]:
        def heads(layer: int, _q: Any, _k: Any, _v: Any, given: Any, _options: Any) -> Any:
            out = np.array(given, order="C")
            edit(layer, out, slice(None) if len(out) == self.rows else self._offsets[1:] - 1)
            return out

        def states(layer: int, x: NDArray[Any]) -> NDArray[Any] | None:
            if start is None:
                self._states[layer] = np.ascontiguousarray(x)
            return self._states[layer] if layer == start else None

        out = np.empty((len(self.starts), self._model.info.vocabulary), np.float32)
        arrays = _arrays.views(ids=self._ids, offsets=self._offsets, out=out)
        _core.probe_logits(self._model._model, arrays, heads, states, start or 0, whole)
        return out


class NativeSubject:
    patch_size: int | None = None

    def __init__(self, model: Model) -> None:
        self._model = model
        quantization = model.info.quantization
        self.name = f"{model._name} in {quantization}" if quantization else model._name
        self.window = model.info.max_length
        self.generates = model.info.generates and not model.info.has_encoder
        if model.info.has_encoder:
            self.name += " (its encoder)"
        self.tokenizer = model._tokens.plain

    def _embedding(self, ids: Any, hook: Any) -> NDArray[Any]:
        out = np.empty(self._model._model.info().whole_embedding_width, np.float32)
        _core.probe_embedding(self._model._model, _arrays.views(ids=_ids(ids), out=out), hook)
        return out

    def observe(self, ids: Any, observer: Observer) -> None:
        self._embedding(ids, _showing(observer))

    def observe_target(self, ids: Any, target: str, observer: Observer) -> list[str]:
        tokens = self.tokenizer.encode(target).ids
        arrays = _arrays.views(ids=_ids(ids), target=_ids(tokens))
        _core.probe_target(self._model._model, arrays, _showing(observer))
        return pieces_of(self.tokenizer, tokens)

    def measure(self, ids: Any, silenced: tuple[int, int]) -> float | NDArray[Any]:
        def silence(layer: int, _q: Any, _k: Any, _v: Any, given: Any, _options: Any) -> Any:
            if layer != silenced[0]:
                return None
            out = np.array(given, order="C")
            out[:, silenced[1]] = 0
            return out

        if not self.generates:
            return self._embedding(ids, silence)
        return _core.probe_loss(self._model._model, _arrays.views(ids=_ids(ids)), silence)

    def run(self, texts: list[list[int]]) -> NativeRun:
        return NativeRun(self._model, texts)

    def shares(self, ids: list[int], factors: dict[int, float]) -> tuple[NDArray[Any], float]:
        out = np.empty((self._model.info.layers, self._model.info.heads), np.float32)
        arrays = _arrays.views(ids=_ids(ids), out=out)
        return out, _core.probe_shares(self._model._model, arrays, factors)
