"""A model's engine on a thread of its own, and the way to it from the event loop."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from regard._model.controls import Controls
from regard._model.engine import Engine
from regard._model.reply import Reply
from regard._model.schema import Schema
from regard._serve.errors import as_refusal
from regard._serve.metrics import ModelMetrics


@dataclass(frozen=True)
class Update:
    """What one choice has added."""

    index: int
    pieces: list[str]
    logprobs: list[list[tuple[int, float]]]
    tokens: int
    cached_tokens: int
    finish_reason: str | None


@dataclass(eq=False)
class Job:
    """All the choices of one request."""

    choices: list[tuple[Sequence[int], Controls]]
    schema: Schema | None
    updates: asyncio.Queue[Update | BaseException] = field(default_factory=asyncio.Queue)
    arrived: float = field(default_factory=time.perf_counter)
    requests: list[int] = field(default_factory=list)


@dataclass
class _Choice:
    job: Job
    index: int
    pieces: int = 0  # That have been passed on.
    tokens: int = 0


class Worker:
    def __init__(self, engine: Engine, metrics: ModelMetrics) -> None:
        self._engine = engine
        self._metrics = metrics
        self._orders: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._choices: dict[int, _Choice] = {}
        self._outbox: list[tuple[Job, Update | BaseException]] = []

    def start(self, until: contextlib.ExitStack) -> None:
        thread = threading.Thread(target=self._work, args=[asyncio.get_running_loop()])
        thread.start()
        until.callback(thread.join)
        until.callback(self._orders.put, None)

    async def submit(self, job: Job, until: contextlib.ExitStack) -> AsyncIterator[Update]:
        """It waits for the first update, so that a refusal comes before any response."""
        self._orders.put(lambda: self._submit(job))
        until.callback(self._orders.put, lambda: self._cancel(job))

        async def take() -> Update:
            if isinstance(update := await job.updates.get(), BaseException):
                raise update
            return update

        async def updates(update: Update) -> AsyncIterator[Update]:
            left = len(job.choices)
            while True:
                yield update
                if (left := left - (update.finish_reason is not None)) == 0:
                    return
                update = await take()

        return updates(await take())

    # The rest runs on the thread.

    def _submit(self, job: Job) -> None:
        try:
            for index, (prompt, controls) in enumerate(job.choices):
                job.requests.append(self._engine.submit(prompt, controls, job.schema))
                self._choices[job.requests[-1]] = _Choice(job, index)
        except Exception as error:
            self._fail(job, as_refusal(error))

    def _cancel(self, job: Job) -> None:
        for request in job.requests:
            self._engine.cancel(request)
            self._choices.pop(request, None)

    def _fail(self, job: Job, error: BaseException) -> None:
        self._cancel(job)
        self._outbox.append((job, error))

    def _pass_on(self, request: int, reply: Reply) -> None:
        if (choice := self._choices.get(request)) is None:
            return  # Another of its job has just failed.
        if reply.error is not None:
            self._fail(choice.job, as_refusal(reply.error))
            return
        if choice.pieces == 0:
            self._metrics.count_prompt(reply, time.perf_counter() - choice.job.arrived)
        update = Update(
            choice.index,
            reply.pieces[choice.pieces :],
            reply.logprobs[choice.tokens :],
            len(reply.ids) - choice.tokens,
            reply.cached_tokens,
            reply.finish_reason,
        )
        self._metrics.generated.inc(update.tokens)
        self._outbox.append((choice.job, update))
        choice.pieces, choice.tokens = len(reply.pieces), len(reply.ids)
        if reply.has_ended:
            del self._choices[request]

    def _step(self) -> None:
        try:
            for request, reply in self._engine.step().items():
                self._pass_on(request, reply)
        except Exception as error:  # The machine is out of memory, most likely.
            for job in {choice.job for choice in self._choices.values()}:
                self._fail(job, error)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        def deliver(outbox: list[tuple[Job, Update | BaseException]]) -> None:
            for job, update in outbox:
                job.updates.put_nowait(update)

        while True:
            # Only those that are there now: a stream of orders must not hold up the steps.
            for _ in range(self._orders.qsize() or not self._choices):
                if (order := self._orders.get()) is None:
                    return
                order()
            self._step()
            self._metrics.observe(self._engine.scheduler)
            if self._outbox:
                loop.call_soon_threadsafe(deliver, self._outbox)
                self._outbox = []
