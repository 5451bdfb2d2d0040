"""Tool calls: the schema that forces one, and finding them in a model's text.

A call is a JSON object with a `name`, and its `arguments` or `parameters`. Calls follow a
<tool_call>, as in Qwen and Hermes, or are all of the text, as in Llama 3 and Mistral.
"""

import json
import re
import secrets
from typing import Any

from regard._model.reply import unfinished_start
from regard._serve.protocol import Function

_TAG = "<tool_call>"
_BETWEEN = re.compile(r"(?:[\s;,\[\]]|</?tool_call>|TOOL_CALLS)*")
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def on_its_own(schema: dict[str, Any], name: str) -> dict[str, Any]:
    """Its references then still mean its own definitions, inside another schema."""
    return {"$id": f"regard:///{name}"} | schema


def call_schemas(functions: list[Function]) -> list[dict[str, Any]]:
    return [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                "arguments": on_its_own(
                    {"type": "object"} | (function.parameters or _NO_ARGUMENTS), f"tool-{at}"
                ),
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for at, function in enumerate(functions)
    ]


class CallFinder:
    """Passes text on until it looks like a call, and holds the rest."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._held = ""
        self._has_begun = False
        self._is_holding = False

    def add(self, text: str) -> str:
        if not self._names:
            return text
        self._held += text
        if self._is_holding or self._held.isspace() or not self._held:
            return ""
        end = self._held.find(_TAG)
        if not self._has_begun and self._held.lstrip()[0] in "{[":
            end = 0
        self._has_begun, self._is_holding = True, end >= 0
        content = self._held[: end if end >= 0 else unfinished_start(self._held, [_TAG])].rstrip()
        self._held = self._held[len(content) :]
        return content

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """What was held is all calls, or else all text."""
        calls, at = [], 0
        while self._is_holding and (at := _skip(self._held, at)) < len(self._held):
            try:
                call, at = json.JSONDecoder().raw_decode(self._held, at)
            except (ValueError, RecursionError):
                return self._held, []
            if not isinstance(call, dict) or call.get("name") not in self._names:
                return self._held, []
            given = call.get("arguments", call.get("parameters", {}))
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            function = {"name": call["name"], "arguments": arguments}
            # Mistral's templates take only ids of nine letters and digits.
            calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})
        return ("" if calls else self._held), calls


def _skip(text: str, at: int) -> int:
    between = _BETWEEN.match(text, at)
    return between.end() if between else at
