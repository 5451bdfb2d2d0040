"""One generation: its prompt's tokens, its cache, and the text that follows."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np

from regard import _arrays, _core
from regard._cache import KVCache, stored_type
from regard._model.context import Context, is_context, load_context
from regard._model.settings import warn
from regard._model.tokens import Tokens, TooManyTokensError
from regard._outputs import check_replaceable
from regard._scalars import file_path, flag, integer, number, refuse_type, text

Prompt = str | Sequence[Mapping[str, Any]]

_ONE_MESSAGE = (
    "a context is one message, so this prompt is saved as more of that message, without the reply. "
    "For a conversation that keeps its turns, give Model.generate a list of messages."
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """`Model.stream` describes them."""

    max_tokens: int | None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    chat: bool | None = None
    system: str | None = None
    cache_dtype: Any = None
    window: int | None = None
    tolerance: float = 0.0
    context: str | os.PathLike[str] | None = None
    save_context: str | os.PathLike[str] | None = None
    document: str = ""
    """Goes between a context's text and the prompt."""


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
    if not chat or tokens.chat_template is None:
        cause = "the model has none" if chat else "it is turned off"
        raise ValueError(f"generate: a chat or a system message needs a chat template, but {cause}")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if options.system is not None:
        messages.insert(
            0, {"role": "system", "content": text("generate", "system", options.system)}
        )
    from regard._model.chat import render_chat

    rendered = render_chat(tokens.chat_template, messages, tokens.special, now)
    return tokens.encode(rendered, special=False, most=most)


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


def _optional(name: str, value: int | None, low: int, high: int = 2**63 - 1) -> int | None:
    return None if value is None else integer("generate", name, value, low, high)


class Generation:
    """Making one checks everything, and runs nothing."""

    def __init__(
        self, model: _core.Model, tokens: Tokens, prompt: Prompt, options: Options
    ) -> None:
        _check_prompt(prompt, options)
        self._tokens = tokens
        self._save_to = options.save_context
        if self._save_to is not None:
            if options.tolerance:
                raise ValueError(
                    f"generate: tolerance is {options.tolerance}, expected 0 for a saved context, "
                    "which later calls take as exact"
                )
            check_replaceable(file_path("generate", self._save_to), "a saved context", is_context)
        self._has_encoder = model.info().has_encoder
        if self._has_encoder and (self._save_to, options.context) != (None, None):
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
        window, most = _optional("window", options.window, 1), model.info().max_length
        try:
            endless = window is not None and self._save_to is None
            self.prompt = _encode(tokens, prompt, options, now, None if endless else most)
        except TooManyTokensError:
            raise ValueError(
                f"generate: the prompt has more tokens than the model's window of {most}"
            ) from None
        self.skipped = max(earlier.shared_with(self.prompt), 0) if earlier else 0
        if cache is not None and self.skipped < cache._cache.least_length(0):
            self.skipped = 0  # The window layers no longer have what comes before.
        self.generated = 0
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
        self._run = _core.Generation(
            model=model,
            arrays=_arrays.views(prompt=np.array(self.prompt, np.int64)),
            cache=self._cache._cache,
            skipped=self.skipped,
            max_tokens=_optional("max_tokens", options.max_tokens, 0),
            temperature=number("generate", "temperature", options.temperature),
            top_k=_optional("top_k", options.top_k, 1),
            top_p=number("generate", "top_p", options.top_p),
            seed=_optional("seed", options.seed, 0, 2**64 - 1),
            window=window,
            tolerance=number("generate", "tolerance", options.tolerance),
            report=self.report,
        )

    def _make_cache(self, model: _core.Model, loaded: KVCache | None, dtype: Any) -> KVCache:
        name = None if dtype is None else stored_type("generate", "cache_dtype", dtype)
        if loaded is not None:
            if name not in (None, loaded.dtype):
                raise ValueError(
                    f"generate: cache_dtype is {name}, expected the context's, {loaded.dtype}"
                )
            loaded.truncate(0, self.skipped)
            return loaded
        info = model.info()
        name = name or ("float16" if info.quantization else "float32")
        sizes = info.layers, info.kv_heads, info.head_dim
        cache = KVCache(*sizes, dtype=name, windows=model.cache_windows())
        cache.new_sequence()
        return cache

    def read(self) -> Iterator[int]:
        """Reads the prompt, and gives the number of tokens read after each part."""
        while left := self._run.read():
            yield len(self.prompt) - left
        if self._save_to is not None:
            self._cache._cache.save(file_path("generate", self._save_to), self._metadata)
            self._save_to = None

    def _ids(self) -> Iterator[int]:
        for _ in self.read():
            pass
        while (token := self._run.next()) is not None:
            self.generated += 1
            yield token

    def pieces(self) -> Iterator[str]:
        return self._tokens.pieces([] if self._has_encoder else self.prompt, self._ids())
