"""The library's engine, with text: `generate`, `generate_many`, chats and the server run on it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from regard import _arrays, _core
from regard._cache import KVCache, stored_type
from regard._kinds import DTYPE_NUMBERS
from regard._model.controls import Controls
from regard._model.reply import Reply
from regard._model.tokens import Detokenizer, Tokens

if TYPE_CHECKING:
    from regard._model.schema import Schema


def cache_type(dtype: Any) -> str | None:
    return None if dtype is None else stored_type("generate", "cache_dtype", dtype)


def new_cache(model: _core.Model, dtype: Any) -> KVCache:
    """With the one sequence 0."""
    info = model.info()
    name = cache_type(dtype) or ("float16" if info.quantization else "float32")
    sizes = info.layers, info.kv_heads, info.head_dim
    cache = KVCache(*sizes, dtype=name, windows=model.cache_windows())
    cache.new_sequence()
    return cache


class Engine:
    """One thread at a time may use it."""

    def __init__(
        self, model: _core.Model, tokens: Tokens, cache_dtype: Any = None, **options: Any
    ) -> None:
        """`options` are those of `_core.Scheduler`."""
        name = cache_type(cache_dtype)
        number = None if name is None else DTYPE_NUMBERS[name]
        self.scheduler = _core.Scheduler(model, cache_dtype=number, **options)
        self._tokens = tokens
        self._has_encoder = model.info().has_encoder
        self.replies: dict[int, Reply] = {}
        """Of the requests that have not ended, by their ids."""

    def submit(
        self,
        prompt: Sequence[int],
        controls: Controls,
        schema: Schema | None = None,
        skipped: int = 0,
    ) -> int:
        """The first `skipped` tokens are in the cache that the engine was given."""
        options, stops = controls.request_options(schema), controls.stop_strings()
        arrays = _arrays.views(prompt=np.array(prompt, np.int64))
        request = self.scheduler.submit(arrays, options, skipped)
        detokenizer = Detokenizer(self._tokens, [] if self._has_encoder else prompt)
        self.replies[request] = Reply(
            detokenizer, len(prompt), stops, controls.logprobs is not None
        )
        return request

    def step(self) -> dict[int, Reply]:
        """Gives the replies that have grown or ended."""
        changed = {}
        for event in self.scheduler.step():
            if (reply := self.replies.get(event.request)) is None:
                continue  # The rest of a draft, after a stop string.
            reply.take(event)
            changed[event.request] = reply
            if reply.has_ended:
                self.scheduler.end(event.request, keeps_prefix=True)
                del self.replies[event.request]
        return changed

    def cancel(self, request: int) -> None:
        self.scheduler.end(request, keeps_prefix=False)
        self.replies.pop(request, None)

    def pieces(self, reply: Reply) -> Iterator[str]:
        """Runs until this reply has ended."""
        given = 0
        while True:
            fresh, given = reply.pieces[given:], len(reply.pieces)
            yield from filter(None, fresh)
            if reply.error is not None:
                raise reply.error
            if reply.has_ended:
                return
            self.step()
