"""Reading text as people save it, and writing a file in one step."""

import codecs
import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from regard import _core

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class TextFile:
    """A file, or for "-" the standard input. A byte order mark says its encoding; without one it is
    `encoding`. Every kind of line end becomes "\\n"."""

    def __init__(self, path: Path, source: BinaryIO, encoding: str) -> None:
        self.name = "the input" if str(path) == "-" else repr(str(path))
        self._source = source
        self.size = os.fstat(source.fileno()).st_size if source.seekable() else None
        start = source.peek(4)  # type: ignore[attr-defined]
        self._encoding = next((_MARKS[mark] for mark in _MARKS if start.startswith(mark)), encoding)
        try:
            self._text = io.TextIOWrapper(source, self._encoding, "surrogateescape")
        except LookupError:
            raise ValueError(f"--encoding is {encoding!r}, expected one such as cp1252") from None

    @property
    def position(self) -> int:
        return self._source.tell() if self.size else 0

    def lines(self) -> Iterator[tuple[int, str]]:
        advice = "save it as UTF-8, or give its --encoding, such as cp1252 or utf-16-le"
        try:
            for number, line in enumerate(self._text, 1):
                if _NOT_TEXT.search(line):
                    raise ValueError(
                        f"line {number} of {self.name} is not {self._encoding} text: {advice}"
                    )
                yield number, line.lstrip("\ufeff")  # Files that were joined have several marks.
        except UnicodeError:
            raise ValueError(f"{self.name} is not {self._encoding} text: {advice}") from None

    def record(self, number: int, line: str, field: str) -> dict[str, Any]:
        """A line of JSON Lines: an object whose `field` is text, or just a string."""
        where = f"line {number} of {self.name}"
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise ValueError(f"{where} is not JSON ({cause}), expected one value a line") from None
        record = {field: value} if isinstance(value, str) else value
        if not isinstance(record, dict):
            raise ValueError(f"{where} is not an object or a string, expected one of those")
        if not isinstance(record.get(field), str):
            raise ValueError(f"{where} has no text under {field!r}: name its key with --field")
        if re.search("[\ud800-\udfff]", record[field]):
            raise ValueError(f"{where} has half of a surrogate pair, expected text")
        return record


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextFile]:
    with os.fdopen(sys.stdin.fileno(), "rb") if str(path) == "-" else path.open("rb") as source:
        yield TextFile(path, source, encoding)


def read_text(path: Path, encoding: str) -> str:
    with open_text(path, encoding) as file:
        return "".join(line for _, line in file.lines())


def write_file(path: Path, text: str) -> None:
    file = _core.ReplacingFile(os.fsencode(path))
    file.write(0, text.encode())
    file.commit()
