"""Generating from text: a prompt's tokens, its cache, and what follows."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from regard import _core
from regard._cache import KVCache
from regard._model.context import Context, is_context, load_context, shared_tokens
from regard._model.controls import Controls, optional_integer
from regard._model.engine import Engine, cache_type, new_cache
from regard._model.reply import Completion
from regard._model.settings import warn
from regard._model.tokens import Tokens
from regard._outputs import check_replaceable
from regard._scalars import file_path, flag, number, refuse_type, text

if TYPE_CHECKING:
    from regard._model.schema import Schema

Prompt = str | Sequence[Mapping[str, Any]]

_ONE_MESSAGE = (
    "a context is one message, so this prompt is saved as more of that message, without the reply. "
    "For a conversation that keeps its turns, use `regard chat`, or give "
    "Model.generate a list of messages."
)


@dataclass(frozen=True, kw_only=True)
class Options(Controls):
    """`Model.stream` describes them."""

    chat: bool | None = None
    system: str | None = None
    cache_dtype: Any = None
    window: int | None = None
    tolerance: float = 0.0
    invariant: bool = True
    context: str | os.PathLike[str] | None = None
    save_context: str | os.PathLike[str] | None = None
    document: str = ""
    """Goes between a context's text and the prompt."""
    drafts: bool = True
    """They change no token. Benchmarks turn them off to time a step."""


def _uses_chat(tokens: Tokens, prompt: Prompt, options: Options) -> bool:
    if options.chat is not None:
        return flag("generate", "chat", options.chat)
    return options.system is not None or not isinstance(prompt, str) or bool(tokens.chat_template)


def _joined(parts: list[str], chat: bool) -> str:
    """In a chat, a document's last word and a question's first must not become one."""
    whole = ""
    for part in filter(None, parts):
        touches = chat and whole and not (whole[-1].isspace() or part[0].isspace())
        whole += "\n\n" + part if touches else part
    return whole


def _encode(
    tokens: Tokens, prompt: Prompt, options: Options, now: datetime, most: int | None
) -> array[int]:
    chat = _uses_chat(tokens, prompt, options)
    if not chat and isinstance(prompt, str) and options.system is None:
        return tokens.encode(prompt, most=most)
    if not chat:
        raise ValueError(
            "generate: a chat or a system message needs a chat template, but it is turned off"
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if options.system is not None:
        messages.insert(
            0, {"role": "system", "content": text("generate", "system", options.system)}
        )
    from regard._model.chat import encode_chat

    return encode_chat(tokens, messages, now, most)


def _check_prompt(prompt: Prompt, options: Options) -> None:
    if isinstance(prompt, str):
        text("generate", "prompt", prompt)
        return
    if not isinstance(prompt, Sequence) or not all(isinstance(each, Mapping) for each in prompt):
        refuse_type("generate", "prompt", prompt, "a string or a list of messages")
    if not prompt:
        raise ValueError("generate: prompt is an empty list, expected at least one message")
    for message in prompt:
        assert not isinstance(message, str)
        text("generate", "a message's role", message.get("role"))
        if message.get("content") is not None or not message.get("tool_calls"):
            text("generate", "a message's content", message.get("content"))
    if options.context is not None or options.save_context is not None:
        raise ValueError("generate: prompt is a list of messages, expected a string with a context")


class Generation:
    """Making one checks everything, and runs nothing."""

    def __init__(
        self,
        model: _core.Model,
        tokens: Tokens,
        prompt: Prompt,
        options: Options,
        schema: Schema | None,
    ) -> None:
        _check_prompt(prompt, options)
        self._save_to = options.save_context
        if self._save_to is not None:
            if options.tolerance:
                raise ValueError(
                    f"generate: tolerance is {options.tolerance}, expected 0 for a saved context, "
                    "which later calls take as exact"
                )
            check_replaceable(file_path("generate", self._save_to), "a saved context", is_context)
        if model.info().has_encoder and (self._save_to, options.context) != (None, None):
            raise ValueError("generate: a model with an encoder takes no context")
        metadata = model.cache_metadata()
        earlier, cache = None, None
        if options.context is not None:
            earlier, cache = load_context(options.context, metadata)
            if options.system is None and options.chat is not False:
                chat = earlier.chat if options.chat is None else options.chat
                options = replace(options, chat=chat, system=earlier.system)
        now = earlier.time if earlier else datetime.now()
        chat = _uses_chat(tokens, prompt, options)
        if chat and earlier and prompt and self._save_to is not None:
            warn([_ONE_MESSAGE])
        if isinstance(prompt, str):
            prompt = _joined([earlier.text if earlier else "", options.document, prompt], chat)
        window, most = optional_integer("window", options.window, 1), model.info().max_length
        endless = window is not None and self._save_to is None
        self.prompt = _encode(tokens, prompt, options, now, None if endless else most)
        self.skipped = shared_tokens(cache, earlier.ids, self.prompt) if earlier and cache else 0
        self.report = _core.SkipReport()
        if self._save_to is not None and window is not None and len(self.prompt) > window:
            raise ValueError(
                f"generate: the prompt has {len(self.prompt)} tokens, expected at most the window "
                f"of {window} for a saved context"
            )
        if self._save_to is not None:
            metadata |= Context(str(prompt), self.prompt, now, chat, options.system).metadata()
        self._metadata = metadata
        self._cache = self._make_cache(model, cache, options.cache_dtype)
        self._engine = Engine(
            model,
            tokens,
            cache=self._cache._cache,
            report=self.report,
            window=window,
            drafts=options.drafts,
            invariant=flag("generate", "invariant", options.invariant),
            tolerance=number("generate", "tolerance", options.tolerance),
        )
        self._request = self._engine.submit(self.prompt, options, schema, self.skipped)
        self._reply = self._engine.replies[self._request]

    def _make_cache(self, model: _core.Model, loaded: KVCache | None, dtype: Any) -> KVCache:
        if loaded is None:
            return new_cache(model, dtype)
        if (name := cache_type(dtype)) not in (None, loaded.dtype):
            raise ValueError(
                f"generate: cache_dtype is {name}, expected the context's, {loaded.dtype}"
            )
        loaded.truncate(0, self.skipped)
        return loaded

    @property
    def generated(self) -> int:
        return len(self._reply.ids)

    def read(self) -> Iterator[int]:
        """Reads the prompt, and gives the number of tokens read after each part."""
        while left := self._engine.scheduler.unread_prompt(self._request):
            yield len(self.prompt) - left
            self._engine.step()
        if self._save_to is not None:
            self._cache._cache.save(file_path("generate", self._save_to), self._metadata)
            self._save_to = None

    def pieces(self) -> Iterator[str]:
        for _ in self.read():
            pass
        yield from self._engine.pieces(self._reply)

    def complete(self) -> Completion:
        for _ in self.pieces():
            pass
        return self._reply.completion()


def complete_many(
    model: _core.Model,
    tokens: Tokens,
    prompts: list[Prompt],
    options: Options,
    schema: Schema | None,
    cache_bytes: int | None,
) -> list[Completion]:
    """It checks every prompt before it runs any."""
    budget = optional_integer("cache_bytes", cache_bytes, 0)
    invariant = flag("generate_many", "invariant", options.invariant)
    engine = Engine(
        model,
        tokens,
        options.cache_dtype,
        cache_bytes=budget,
        drafts=options.drafts,
        invariant=invariant,
    )
    now, most = datetime.now(), model.info().max_length
    engine.cancel(engine.submit([0], options))  # An option's error is no prompt's.
    for at, prompt in enumerate(prompts):
        try:
            _check_prompt(prompt, options)
            engine.submit(_encode(tokens, prompt, options, now, most), options, schema)
        except (ValueError, TypeError) as error:
            raise type(error)(f"{error}, in prompt {at}") from None
    replies = list(engine.replies.values())
    while engine.replies:
        for reply in engine.step().values():
            if reply.error is not None:
                raise reply.error
    return [reply.completion() for reply in replies]
