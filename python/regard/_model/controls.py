"""What a request may ask of the choice of its tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from regard import _core
from regard._scalars import integer, number, refuse_type, text

if TYPE_CHECKING:
    from regard._model.schema import Schema


def optional_integer(name: str, value: int | None, low: int, high: int = 2**63 - 1) -> int | None:
    return None if value is None else integer("generate", name, value, low, high)


@dataclass(frozen=True, kw_only=True)
class Controls:
    """`Model.stream` describes them."""

    max_tokens: int | None
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None

    def stop_strings(self) -> list[str]:
        given: Any = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if not isinstance(given, Sequence):
            refuse_type("generate", "stop", given, "a string or a list of them")
        if not all(text("generate", "a stop string", each) for each in given):
            raise ValueError("generate: a stop string is empty, expected at least one character")
        return list(given)

    def request_options(self, schema: Schema | None) -> _core.RequestOptions:
        options = _core.RequestOptions()
        options.max_tokens = optional_integer("max_tokens", self.max_tokens, 0)
        options.top_k = optional_integer("top_k", self.top_k, 1)
        options.seed = optional_integer("seed", self.seed, 0, 2**64 - 1)
        options.logprobs = optional_integer("logprobs", self.logprobs, 0)
        for name in ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"):
            setattr(options, name, number("generate", name, getattr(self, name)))
        if (penalty := self.repetition_penalty) is not None:
            options.repetition_penalty = number("generate", "repetition_penalty", penalty)
        if not isinstance(self.logit_bias, Mapping | None):
            refuse_type("generate", "logit_bias", self.logit_bias, "a dict of token ids to numbers")
        options.logit_bias = {
            integer("generate", "a key of logit_bias", token): number("generate", "a bias", bias)
            for token, bias in (self.logit_bias or {}).items()
        }
        if schema is not None:
            options.stop_at(schema.stop_tokens)
            options.constrain(schema.constraint())
        return options
