"""A JSON file of a model's settings. src/model/files/known_keys.h says how keys are checked."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from regard import _core

_KINDS = {bool: "true or false", int: "an integer", str: "text", list: "a list", dict: "an object"}


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=2)


class Settings:
    """An object in such a file. Every error names the file and the key."""

    def __init__(self, name: str, values: dict[str, Any], within: str = "") -> None:
        self.name = name
        self.values = values
        self._within = within

    @classmethod
    def read(cls, path: Path) -> Settings:
        """Empty if there is no such file."""
        name = repr(str(path))
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise ValueError(f"{name} is not a JSON object")
        return cls(name, values)

    def refuse(self, key: str, expected: str) -> NoReturn:
        value = json.dumps(self.values.get(key))
        raise ValueError(
            f"{self.name} has {self._within + key!r} = {value:.80}, expected {expected}"
        )

    def get(self, key: str, *kinds: type, default: Any = None) -> Any:
        """A null counts as no value."""
        value = self.values.get(key)
        if value is not None and type(value) not in kinds:
            self.refuse(key, " or ".join(_KINDS[kind] for kind in kinds if kind in _KINDS))
        return default if value is None else value

    def object(self, key: str) -> Settings:
        return Settings(self.name, self.get(key, dict, default={}), f"{self._within}{key}/")

    def review(self, known_keys: str) -> None:
        """Raises for the keys that this list refuses, and warns of those that it lacks."""
        # The lists need no more of a value than this, and a tokenizer's may be huge.
        flat = {key: _in_brief(value) for key, value in self.values.items()}
        name = f"{self.name}, in {self._within[:-1]!r}," if self._within else self.name
        warn(_core.review_keys(known_keys, name, json.dumps(flat)))


def _in_brief(value: Any) -> Any:
    if isinstance(value, (list, dict)):
        return [0] if value else None
    huge = isinstance(value, (int, float)) and not abs(value) < 2**63
    return str(value)[:80] if huge or isinstance(value, str) else value
