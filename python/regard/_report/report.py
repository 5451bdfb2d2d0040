"""The result of an inspection, as JSON and as a page."""

from __future__ import annotations

import dataclasses
import html
import json
import re
from typing import Any, Self

from regard._report.heads import HeadSummary
from regard._report.page import render


def is_report(start: bytes) -> bool:
    """Whether a file that begins so is from `to_json` or `to_html`."""
    is_page = start.startswith(b"<!doctype html>") and b"<title>Attention heads</title>" in start
    return is_page or re.match(rb'\{\n "model": ".*",\n "tokens": \[', start) is not None


class HeadReport:
    """Make one with `regard.inspect`. A notebook shows its page."""

    model: str
    tokens: list[str]
    heads: list[HeadSummary]
    _notes: dict[str, Any]
    _pictures: dict[str, Any]

    def __init__(self) -> None:
        raise TypeError("make a HeadReport with regard.inspect(model, text)")

    @classmethod
    def _make(
        cls,
        model: str,
        tokens: list[str],
        heads: list[HeadSummary],
        notes: dict[str, Any],
        pictures: dict[str, Any],
    ) -> Self:
        self = cls.__new__(cls)
        self.model, self.tokens, self.heads = model, tokens, heads
        self._notes, self._pictures = notes, pictures
        return self

    def __repr__(self) -> str:
        heads, tokens = len(self.heads), len(self.tokens)
        return f"<HeadReport on {heads} heads of {self.model} over {tokens:,} tokens>"

    def _data(self) -> dict[str, Any]:
        heads = [dataclasses.asdict(head) for head in self.heads]
        return {"model": self.model, "tokens": self.tokens, "heads": heads}

    def to_json(self) -> str:
        """An object with `model`, `tokens` and `heads`."""
        return json.dumps(self._data(), indent=1)

    def to_html(self) -> str:
        """One page that needs no network."""
        return render(self._data() | self._notes | self._pictures)

    def _repr_html_(self) -> str:
        return (
            f'<iframe title="Attention heads" sandbox="allow-scripts allow-downloads" '
            f'srcdoc="{html.escape(self.to_html())}" '
            'style="width:100%;height:760px;border:0"></iframe>'
        )
