"""Holding a model's text to a JSON schema. llguidance says which tokens may come next."""

import ctypes
import json
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from regard import _core
from regard._model.tokens import Tokens
from regard._scalars import refuse_type

MOST_BYTES = 1 << 18
MOST_DEPTH = 64


def check_json(name: str, value: Any) -> None:
    level, count = [value], 0
    for _ in range(MOST_DEPTH + 1):
        nested = [x.values() if isinstance(x, Mapping) else x for x in level if _nests(x)]
        count += sum(map(len, nested))
        level = [each for members in nested for each in members] if count <= MOST_BYTES else []
    if level:
        raise ValueError(f"{name} is nested more than {MOST_DEPTH} deep")
    if count > MOST_BYTES or len(json.dumps(value)) > MOST_BYTES:
        raise ValueError(f"{name} has more than {MOST_BYTES:,} bytes")


def _nests(value: Any) -> bool:
    return isinstance(value, (Mapping, list, tuple))


class Schema:
    """Compiled once, for any number of requests."""

    def __init__(self, tokenizer: LLTokenizer, schema: Any) -> None:
        if not isinstance(schema, Mapping):
            refuse_type("generate", "json_schema", schema, "a dict")
        check_json("generate: the JSON schema", schema)
        # Where any white space is allowed, small models can write it without end.
        grammar = LLMatcher.grammar_from_json_schema(
            json.dumps(schema),
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
        limits = LLParserLimits(verbose_errors=False)
        self._start = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        self.stop_tokens = tokenizer.eos_tokens
        _check(self._start)

    def constraint(self) -> Callable[[int | None, int, int], None]:
        matcher = self._start

        def allow(last: int | None, address: int, size: int) -> None:
            nonlocal matcher
            if last is None:
                matcher = matcher.deep_copy()  # Not before, since many requests may be waiting.
            else:
                matcher.consume_token(last)
            mask = b"" if matcher.is_stopped() else matcher.compute_bitmask()
            _check(matcher)
            ctypes.memmove(address, mask, min(size, len(mask)))

        return allow


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:300]
        raise ValueError(f"generate: the JSON schema cannot be followed: {cause}")


def byte_tokenizer(tokens: Tokens, info: _core.ModelInfo) -> LLTokenizer:
    """It knows the bytes of each token."""
    stops = [token for token in info.stop_tokens if 0 <= token < info.vocabulary]
    count = max(info.vocabulary, tokens.plain.get_vocab_size())
    try:
        return LLTokenizer(tokens.plain.to_str(), n_vocab=count, eos_token=stops or None)
    except ValueError as error:
        raise ValueError(
            f"generate: a JSON schema needs a tokenizer that can write any byte: {error}"
        ) from None
