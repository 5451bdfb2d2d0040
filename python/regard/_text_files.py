"""Reading text as people save it."""

import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_ADVICE = "save it as UTF-8, or give its --encoding, such as cp1252 or utf-16-le"


class TextFile:
    """A file, or for "-" the standard input. A byte order mark says its encoding; without one it is
    `encoding`. Every kind of line end becomes "\\n"."""

    def __init__(self, path: Path, source: BinaryIO, encoding: str) -> None:
        self.name = "the input" if str(path) == "-" else repr(str(path))
        self._source = source
        self.size = os.fstat(source.fileno()).st_size if source.seekable() else None
        found = json.detect_encoding(source.peek(4))  # type: ignore[attr-defined]
        self._encoding = found if "".encode(found) else encoding  # If it names one with a mark.
        try:
            self._text = io.TextIOWrapper(source, self._encoding, "surrogateescape")
        except LookupError:
            raise ValueError(f"--encoding is {encoding!r}, expected one such as cp1252") from None

    @property
    def position(self) -> int:
        return self._source.tell() if self.size else 0

    def _refuse(self, where: str, cause: str = "") -> ValueError:
        if cause == "\0":
            return ValueError(
                f"{where} has a NUL character: remove it, or if the file is UTF-16 without a byte "
                "order mark, give --encoding utf-16-le"
            )
        encoding = self._encoding.removesuffix("-sig")
        return ValueError(f"{where} is not {encoding} text: {_ADVICE}")

    def _checked(self, text: str, first_line: int) -> str:
        if ("\0" in text or not text.isascii()) and (found := _NOT_TEXT.search(text)):
            line = first_line + text.count("\n", 0, found.start())
            raise self._refuse(f"line {line} of {self.name}", found[0])
        # Files that were joined have several marks.
        return re.sub("(?m)^\ufeff+", "", text) if "\ufeff" in text else text

    def lines(self) -> Iterator[str]:
        try:
            for number, line in enumerate(self._text, 1):
                yield self._checked(line, number)
        except UnicodeError:
            raise self._refuse(self.name) from None

    def read(self) -> str:
        try:
            return self._checked(self._text.read(), 1)
        except UnicodeError:
            raise self._refuse(self.name) from None


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextFile]:
    with os.fdopen(sys.stdin.fileno(), "rb") if str(path) == "-" else path.open("rb") as source:
        yield TextFile(path, source, encoding)


def read_text(path: Path, encoding: str) -> str:
    with open_text(path, encoding) as file:
        return file.read()
