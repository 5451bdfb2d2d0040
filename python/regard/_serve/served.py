"""A model, with what serves it."""

import time
from typing import Any

from regard._model.engine import Engine
from regard._model.model import Model
from regard._serve.batcher import Batcher, Rows, Text
from regard._serve.errors import ApiError
from regard._serve.metrics import Metrics, ModelMetrics
from regard._serve.worker import Worker


class Served:
    def __init__(self, name: str, model: Model, metrics: Metrics, **engine: Any) -> None:
        """What is wrong with the model's files shows now, and not at a request."""
        self.name = name
        self.model = model
        self.created = int(time.time())
        own = ModelMetrics(metrics, name)
        self.batcher = Batcher(self._encode, own)
        self.worker: Worker | None = None
        if model.info.generates:
            model._generation_options(max_tokens=None)
            running = Engine(model._model, model._tokens, **engine)
            own.observe(running.scheduler)
            self.worker = Worker(running, own)
        else:
            (model.classify if model.info.labels else model.embed)("a")

    def _encode(self, texts: list[Text]) -> Rows:
        ids, numbers = [text.ids for text in texts], range(len(texts))
        if not self.model.info.labels:
            return self.model._embed_ids(ids, None, "input", numbers)
        types = [kind for text in texts for kind in text.types]
        return self.model._classify_ids(ids, types, "document", numbers)

    def require(self, is_able: object, what: str) -> None:
        if not is_able:
            raise ApiError(400, f"the model {self.name!r} cannot {what}", "model")

    def check_ids(self, ids: list[int], param: str) -> list[int]:
        if not ids:
            raise ApiError(400, f"{param} has a text without tokens", param)
        if max(ids) >= (count := self.model.info.vocabulary):
            raise ApiError(
                400, f"{param} has the token {max(ids)}, expected one below {count}", param
            )
        return ids
