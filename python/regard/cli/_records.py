"""The texts in a file: lines, JSON Lines, a JSON array or a table."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from regard._model.settings import warn
from regard._text_files import TextFile
from regard.cli._tables import Table

_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".tab")
_ARRAY = re.compile(r'\[\s*([{"\]]|$)')
# Names with no space after their separators, or with a telling one among them; or a JSON object.
_HEADER = re.compile(
    r'(?i)[\w "]{0,40}([,;\t|]"?\w[\w "]{0,40})+|(?=.*\b(text|id)\b)\w+([,;|] \w+)+|\{'
)


class Record(NamedTuple):
    number: int
    text: str | None
    """None for a blank line or cell."""
    members: dict[str, Any]


def _parsed(line: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(line)
    return None


class Records:
    """A file's name and its first line say what it holds. `unit` is what numbers count."""

    def __init__(self, file: TextFile, suffix: str, field: str | None) -> None:
        self._name = file.name
        self._key = "text" if field is None else field
        self.unit = "line"
        lines, blank, first = file.lines(), 0, ""
        for first in lines:
            if first.strip():
                break
            blank += 1
        self._lines = itertools.chain(
            itertools.repeat("\n", blank), [first] * bool(first.strip()), lines
        )
        first = first.strip()
        is_named = field is not None or suffix in _JSON + _TABLES
        value = _parsed(first) if len(first) < 1 << 20 else None
        if not is_named:
            self.all = self._plain()
            if isinstance(value, dict) or _ARRAY.match(first) or _HEADER.fullmatch(first):
                warn(
                    [
                        f"{file.name} looks like JSON or a table, but each line is taken as it "
                        "is: name the text's key or column with --field"
                    ]
                )
        elif _ARRAY.match(first):
            self.unit, self.all = "item", self._array()
        elif suffix in _JSON or first.startswith("{") or self._is_lone_string(suffix, value):
            self.all = self._json_lines()
        else:
            unsure = isinstance(value, str) and suffix not in _TABLES
            self.all = self._table(Table(file.name, self._lines, field), field, unsure)

    def _is_lone_string(self, suffix: str, value: Any) -> bool:
        """It may also be a header in quotes."""
        is_text = isinstance(value, str) and suffix not in _TABLES
        return is_text and value.casefold() != self._key.casefold()

    def place(self, number: int) -> str:
        return f"{self.unit} {number} of {self._name}"

    def _plain(self) -> Iterator[Record]:
        for number, line in enumerate(map(str.strip, self._lines), 1):
            yield Record(number, line or None, {"text": line})

    def _table(self, table: Table, field: str | None, unsure: bool) -> Iterator[Record]:
        unnamed = field is None and table.field.casefold() != "text"
        if len(table.columns) == 1 and (unsure or unnamed or table.has_title):
            warn([f"in {self._name}, the row {table.field[:40]!r} is taken as its header"])
        names = list(table.columns)
        for at, name in enumerate(names):
            if name in names[:at]:
                names[at] = f"{name}.{at + 1}"
        for number, text, cells in table.rows():
            pairs = zip(names, table.columns, cells, strict=False)
            yield Record(number, text or None, {key: x for key, name, x in pairs if name or x})

    def _json_lines(self) -> Iterator[Record]:
        for number, line in enumerate(self._lines, 1):
            if line := line.strip():
                yield self._of_json(number, self._load(line, number))
            else:
                yield Record(number, None, {})

    def _array(self) -> Iterator[Record]:
        for number, value in enumerate(self._load("".join(self._lines), 1), 1):
            yield self._of_json(number, value)

    def _load(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            raise ValueError(
                f"line {line} of {self._name} is not JSON ({getattr(error, 'msg', error)}), "
                "expected one object or string a line, or one array of them"
            ) from None

    def _of_json(self, number: int, value: Any) -> Record:
        key, where = self._key, self.place(number)
        members = {key: value} if isinstance(value, str) else value
        if not isinstance(members, dict):
            raise ValueError(f"{where} is not an object or a string, expected one of those")
        if key not in members:
            keys = ", ".join(repr(each[:40]) for each in itertools.islice(members, 20)) or "none"
            raise ValueError(
                f"{where} has no text under {key!r}: name its key with --field. It has {keys}"
            )
        if not isinstance(text := members[key], str):
            raise ValueError(f"{where} has {json.dumps(text):.40} under {key!r}, expected text")
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise ValueError(f"{where} has half of a surrogate pair, expected text")
        return Record(number, text, members)
