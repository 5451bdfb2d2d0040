"""Chat templates, in the dialect of Jinja that Transformers has."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from regard._model.sandbox import Sandbox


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
    template: str, messages: Sequence[Mapping[str, Any]], special: dict[str, str], now: datetime
) -> str:
    """`special` has the special tokens by name. The text ends where the assistant begins."""
    variables = {
        "messages": messages,
        "tools": None,
        "documents": None,
        "add_generation_prompt": True,
        "raise_exception": _raise,
        "strftime_now": now.strftime,
    }
    try:
        return _compiled(template)(**special | variables)
    except Exception as error:  # A template is a program, and may fail in any way.
        raise ValueError(f"generate: the model's chat template fails: {error}") from None
