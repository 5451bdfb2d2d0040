"""Running the texts of all waiting requests through an encoder together."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regard._serve.metrics import ModelMetrics

_PART_TOKENS = 1024
_BATCH_TOKENS = 4096


class Text(NamedTuple):
    ids: list[int]
    types: list[int]


Rows = NDArray[np.float32]


def _parts(texts: list[Text]) -> list[list[Text]]:
    ends = itertools.accumulate(len(text.ids) for text in texts)
    groups = itertools.groupby(zip(ends, texts, strict=True), lambda x: x[0] // _PART_TOKENS)
    return [[text for _, text in group] for _, group in groups]


class Batcher:
    """A request queues one part at a time, so a large one does not hold up the small."""

    def __init__(self, run: Callable[[list[Text]], Rows], metrics: ModelMetrics) -> None:
        self._run = run
        self._metrics = metrics
        self._waiting: deque[tuple[list[Text], asyncio.Future[Rows]]] = deque()
        self._task: asyncio.Task[None] | None = None

    async def rows(self, texts: list[Text]) -> Rows:
        """The texts have been checked, or one would fail the others in its batch."""
        results = []
        for part in _parts(texts):
            result: asyncio.Future[Rows] = asyncio.get_running_loop().create_future()
            self._waiting.append((part, result))
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._work())
            results.append(await result)
        return np.concatenate(results)

    async def _work(self) -> None:
        while self._waiting:
            batch, tokens = [], 0
            while self._waiting and tokens < _BATCH_TOKENS:
                part, result = self._waiting.popleft()
                if not result.cancelled():
                    batch.append((part, result))
                    tokens += sum(len(text.ids) for text in part)
            if batch:
                self._metrics.batches.inc()
                self._metrics.prompt.inc(tokens)
                await self._answer(batch)

    async def _answer(self, batch: list[tuple[list[Text], asyncio.Future[Rows]]]) -> None:
        try:
            rows = await asyncio.to_thread(self._run, [text for part, _ in batch for text in part])
        except Exception as error:
            for _, result in batch:
                if not result.cancelled():
                    result.set_exception(error)
            return
        for part, result in batch:
            own, rows = rows[: len(part)], rows[len(part) :]
            if not result.cancelled():
                result.set_result(own)
