"""A file's records, a few at a time, for the commands that give each one a result."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from regard._model.model import TEXTS_AT_ONCE
from regard.cli._records import Record, Records

RecordFile = Annotated[
    Path, typer.Argument(help="One text a line, JSON or a table. - is the standard input.")
]
Field = Annotated[
    str | None,
    typer.Option(help="The text's key in JSON (default: text), or its column in a table."),
]

_MOST_NAMED = 20


class Places:
    """A count of lines, and the first of their numbers."""

    def __init__(self) -> None:
        self.count = 0
        self._first: list[int] = []

    def add(self, numbers: list[int]) -> None:
        self.count += len(numbers)
        self._first += numbers[: _MOST_NAMED - len(self._first)]

    def named(self, unit: str) -> str:
        more = f" and {self.count - _MOST_NAMED:,} more" if self.count > _MOST_NAMED else ""
        plural = "s" if self.count > 1 else ""
        return f": {unit}{plural} {', '.join(map(str, self._first))}{more}" if self.count else ""


def _check_kept(place: str, record: dict[str, Any], key: str, advice: str) -> None:
    """Refuses a record that JSON Lines could not give back whole."""
    if key in record:
        raise ValueError(
            f'{place} has the key "{key}" already: rename it{advice and ", or "}{advice}'
        )
    try:
        json.dumps(record, allow_nan=False)
    except ValueError:
        raise ValueError(
            f"{place} has a number that is NaN or too large{advice and ': '}{advice}"
        ) from None


def batches(
    records: Records, blank: Places, key: str | None, advice: str = ""
) -> Iterator[list[Record]]:
    """Leaves out the blank ones. With `key`, the others will be written out with that key added."""
    batch, size = [], 0
    for record in records.all:
        if record.text is None:
            blank.add([record.number])
            continue
        if key is not None:
            _check_kept(records.place(record.number), record.members, key, advice)
        batch.append(record)
        size += len(record.text)
        if len(batch) == TEXTS_AT_ONCE or size > 1 << 24:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
