"""Chat templates, in the dialect of Jinja that Transformers has."""

from __future__ import annotations

import functools
import json
from array import array
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from regard._model.sandbox import Sandbox
from regard._model.spellings import BREAK
from regard._model.tokens import Tokens
from regard._scalars import text


class _Generation(Extension):
    """{% generation %} marks an assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


@functools.lru_cache(16)
def _compiled(template: str) -> Callable[..., str]:
    return Sandbox(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _Generation],
    ).compile_limited(template)


def render_chat(
    template: str,
    messages: Sequence[Mapping[str, Any]],
    special: dict[str, str],
    now: datetime,
    tools: Any = None,
) -> str:
    """`special` has the special tokens by name. The text ends where the assistant begins."""
    variables = {
        "messages": messages,
        "tools": tools,
        "documents": None,
        "add_generation_prompt": True,
        "raise_exception": _raise,
        "strftime_now": now.strftime,
    }
    try:
        return _compiled(template)(**special | variables)
    except Exception as error:  # A template is a program, and may fail in any way.
        raise ValueError(f"generate: the model's chat template fails: {error}") from None


def encode_chat(
    tokens: Tokens,
    messages: Sequence[Mapping[str, Any]],
    now: datetime,
    most: int | None,
    tools: Any = None,
) -> array[int]:
    """Only the template can write a special token. `most` is as in `Tokens.encode`."""
    template = tokens.chat_template
    if template is None:
        raise ValueError(
            "generate: a chat or a system message needs a chat template, but the model has none"
        )
    messages, tools = tokens.spellings.escape([messages, tools])
    rendered = render_chat(template, messages, tokens.special, now, tools)
    if tools and rendered == render_chat(template, messages, tokens.special, now):
        raise ValueError("generate: tools are given, but the model's chat template shows it none")
    text("generate", "the chat", rendered)
    return tokens.encode(rendered, special=False, most=most, escaped=BREAK in rendered)
