"""A chat that keeps its turns and its cache, and the file that holds both."""

from __future__ import annotations

import json
from collections.abc import Generator
from datetime import datetime
from pathlib import Path
from typing import Any

from regard._cache import KVCache
from regard._model.chat import encode_chat
from regard._model.context import is_context, shared_tokens
from regard._model.controls import Controls
from regard._model.engine import Engine, cache_type, new_cache
from regard._model.model import Model
from regard._model.settings import warn
from regard._model.tokens import TooManyTokensError
from regard._outputs import check_replaceable
from regard._scalars import file_path, text

_VERSION = "1"


def check_conversation_file(path: Path) -> None:
    check_replaceable(
        path, "a saved conversation", lambda start: is_context(start, b"conversation")
    )


class Conversation:
    def __init__(
        self, model: Model, controls: Controls, system: str | None = None, cache_dtype: Any = None
    ) -> None:
        if not model.info.generates or model._tokens.chat_template is None:
            raise ValueError(
                f"{model._name!r} has no chat template, expected a chat model: "
                "try `regard generate`"
            )
        self._model = model
        self._controls = controls
        Engine(model._model, model._tokens).submit([0], controls)  # Checks them now.
        self._system = system
        self._dtype = cache_type(cache_dtype)
        self._cache = new_cache(model._model, cache_dtype)
        self._held: list[int] = []  # What the cache has read, as far as its length goes.
        self._time = datetime.now()  # With another date, a template could give other tokens.
        self._forgotten = 0  # The first messages, for which the window has no room.
        self.messages: list[dict[str, str]] = []
        """The user's and the assistant's in turn."""
        self.skipped = 0
        """The tokens that the last turn found in the cache."""

    def load(self, path: Path) -> None:
        """With another model or type of cache, the turns are read again."""
        cache = KVCache.load(path)
        found, name = cache.metadata, f"the conversation {str(path)!r}"
        if (version := found.get("conversation.version")) != _VERSION:
            raise ValueError(f"{name} has version {version!r}: it needs a newer Regard")
        try:
            self.messages = [
                {key: text("chat", key, message[key]) for key in ("role", "content")}
                for message in json.loads(found["conversation.messages"])
            ]
            self._time = datetime.fromisoformat(found["conversation.time"])
            self._forgotten = int(found["conversation.forgotten"])
            held = [int(number) for number in found["conversation.ids"].split()]
        except (KeyError, ValueError, TypeError) as error:
            raise ValueError(f"{name} is damaged: {error}") from None
        if self._system is None:
            self._system = found.get("conversation.system")
        if found.get("regard.model") != self._model._identity:
            warn([f"{name} was held with another model, so this one reads its turns"])
            self._forgotten = 0
        elif self._dtype in (None, cache.dtype):
            self._cache, self._held = cache, held

    def save(self, path: Path) -> None:
        check_conversation_file(path)
        metadata = self._model._model.cache_metadata() | {
            "conversation.version": _VERSION,
            "conversation.messages": json.dumps(self.messages),
            "conversation.forgotten": str(self._forgotten),
            "conversation.ids": " ".join(map(str, self._held)),
            "conversation.time": self._time.isoformat(),
            **({} if self._system is None else {"conversation.system": self._system}),
        }
        self._cache._cache.save(file_path("chat", path), metadata)

    def _prompt(self, asked: dict[str, str], first: int, most: int) -> list[int] | None:
        system = [] if self._system is None else [{"role": "system", "content": self._system}]
        messages = [*system, *self.messages[first:], asked]
        try:
            ids = encode_chat(self._model._tokens, messages, self._time, most)
        except TooManyTokensError:
            return None
        return list(ids) if len(ids) <= most else None

    def _fitting_prompt(self, asked: dict[str, str]) -> list[int]:
        """Where turns must go, half the window is freed, since all the rest is then read again."""
        window = self._model.info.max_length
        if ids := self._prompt(asked, self._forgotten, window - window // 8):
            return ids
        for first in range(min(self._forgotten + 2, len(self.messages)), len(self.messages) + 1, 2):
            if ids := self._prompt(asked, first, window // (1 + (first < len(self.messages)))):
                if first > self._forgotten:
                    warn([f"the window is full: the model no longer sees turns 1 to {first // 2}"])
                self._forgotten = first
                return ids
        raise ValueError(f"the message is longer than the model's window of {window:,} tokens")

    def answer(self, message: str) -> Generator[str]:
        """A reply that is broken off is kept as far as it got. Without any, the turn is dropped."""
        asked = {"role": "user", "content": text("chat", "the message", message)}
        prompt = self._fitting_prompt(asked)
        self.skipped = shared_tokens(self._cache, self._held, prompt)
        self._cache.truncate(0, self.skipped)
        engine = Engine(self._model._model, self._model._tokens, cache=self._cache._cache)
        reply = engine.replies[engine.submit(prompt, self._controls, skipped=self.skipped)]
        try:
            yield from engine.pieces(reply)
        finally:
            self._held = prompt + reply.ids
            if reply.pieces:
                self.messages += [asked, {"role": "assistant", "content": "".join(reply.pieces)}]
