"""From a request's tokens to its text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from regard import _core
    from regard._model.tokens import Detokenizer


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What `Model.generate` gives with `details=True`."""

    text: str
    finish_reason: str
    """"stop" after a stop token, a stop string or a whole JSON value, and otherwise "length"."""
    prompt_tokens: int
    ids: list[int]
    """The tokens made, with those of a stop string but without a stop token."""
    logprobs: list[float] | None
    """For each of those, by the model's own logits, if they were asked for."""
    top_logprobs: list[dict[int, float]] | None
    """The likeliest tokens in its place, by id, in falling order."""


def unfinished_start(text: str, marks: Sequence[str]) -> int:
    """Where an end of the text begins that more text could make one of `marks`, or its length."""
    first = len(text)
    for mark in marks:
        at = text.find(mark[0], max(len(text) - len(mark) + 1, 0))
        while at >= 0 and not mark.startswith(text[at:]):
            at = text.find(mark[0], at + 1)
        first = first if at < 0 else min(first, at)
    return first


class Reply:
    def __init__(
        self, detokenizer: Detokenizer, prompt_tokens: int, stops: list[str], has_logprobs: bool
    ) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._held = ""  # It may become a stop string.
        self._has_logprobs = has_logprobs
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = 0
        self.pieces: list[str] = []
        """One for each token, and perhaps one more at the end. Some are empty."""
        self.ids: list[int] = []
        self.logprobs: list[list[tuple[int, float]]] = []
        """For each token its own, and then those of the likeliest."""
        self.finish_reason: str | None = None
        self.error: BaseException | None = None

    @property
    def has_ended(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def take(self, event: _core.EngineEvent) -> None:
        try:
            reason = event.finish_reason()
        except BaseException as error:  # Ctrl-C too, if it came within a constraint.
            self.error = error
            return
        self.cached_tokens = event.cached_tokens
        text = self._held
        if event.token is not None:
            self.ids.append(event.token)
            if self._has_logprobs:
                self.logprobs.append(event.logprobs)
            text += self._detokenizer.add(event.token)
        if reason is not None:
            text += self._detokenizer.rest()
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, reason = min(found), "stop"
        else:
            end = len(text) if reason else unfinished_start(text, self._stops)
        self.pieces.append(text[:end])
        self._held = text[end:]
        self.finish_reason = reason

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        wanted = self._has_logprobs
        return Completion(
            text="".join(self.pieces),
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens,
            ids=self.ids,
            logprobs=[each[0][1] for each in self.logprobs] if wanted else None,
            top_logprobs=[dict(each[1:]) for each in self.logprobs] if wanted else None,
        )
