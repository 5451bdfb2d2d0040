"""CSV and its kin: finding the separator and the header."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterator

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # For one column, whose commas are text.
_SAMPLE_LINES = 200
_MOST_TITLE_ROWS = 20

csv.field_size_limit(2**31 - 1)


def _rows(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """Those that are not blank, each with the count of lines up to its end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(end, row) for end, row in rows if any(row)]


def _width(row: list[str]) -> int:
    return sum(map(bool, row))


def _place_of(field: str, row: list[str]) -> int | None:
    folded = [cell.casefold() for cell in row]
    if field in row:
        return row.index(field)
    return folded.index(field.casefold()) if field.casefold() in folded else None


class Table:
    """Titles and blank rows may stand above its header."""

    def __init__(self, name: str, lines: Iterator[str], field: str | None) -> None:
        self._name = name
        sample = list(itertools.islice(lines, _SAMPLE_LINES))
        separators = _SEPARATORS
        if sample and (declared := re.fullmatch(r'"?sep=([^"\s]|\t)"?\s*', sample[0])):  # Excel's.
            separators, sample[0] = declared[1], "\n"
        readings = {each: _rows(sample, each) for each in (*separators, _NO_SEPARATOR)}
        self._separator, self._header_end, self.columns = self._find_header(readings, field)
        place = _place_of(field, self.columns) if field is not None else None
        if place is None and self.columns and (field is not None or _width(self.columns) > 1):
            listed = ", ".join(repr(each[:40]) for each in self.columns[:40] if each)
            raise ValueError(f"{name} has the columns {listed}: name one of them with --field")
        self._place = place or next((at for at, x in enumerate(self.columns) if x and not field), 0)
        self.field = self.columns[self._place] if self.columns else ""
        self._lines = itertools.chain(sample[self._header_end :], lines)

    @staticmethod
    def _find_header(
        readings: dict[str, list[tuple[int, list[str]]]], field: str | None
    ) -> tuple[str, int, list[str]]:
        named = [
            (end, -len(row), separator != _NO_SEPARATOR, separator, row)
            for separator, rows in readings.items()
            for end, row in rows[:_MOST_TITLE_ROWS]
            if _place_of(field or "text", row) is not None
        ]
        if named:
            end, _, _, separator, row = min(named)
            return separator, end, row
        for separator, rows in readings.items():
            usual = statistics.mode(len(row) for _, row in reversed(rows)) if rows else 0
            if usual > 1 and 2 * sum(len(row) == usual for _, row in rows) >= len(rows):
                fitting = [(end, row) for end, row in rows if len(row) == usual]
                return separator, *max(
                    fitting[:_MOST_TITLE_ROWS], key=lambda x: min(_width(x[1]), 2)
                )
        return _NO_SEPARATOR, *next(iter(readings[_NO_SEPARATOR]), (0, []))

    def rows(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each with the line that it begins on, and its text."""
        reader = csv.reader(
            self._lines, delimiter=self._separator, skipinitialspace=True, strict=True
        )
        line = self._header_end + 1
        try:
            for row in reader:
                cells = len(self.columns)
                if any(row[cells:]) or (len(row) <= self._place and any(map(str.strip, row))):
                    raise csv.Error(f"it has {len(row)} cells, and the header has {cells}")
                yield line, row[self._place].strip() if len(row) > self._place else "", row
                line = self._header_end + reader.line_num + 1
        except csv.Error as error:
            cause = str(error).replace("'\0' expected", "a line's end expected")
            raise ValueError(
                f"line {line} of {self._name} is not a row of the table ({cause}): a cell with a "
                'separator, a line break or a " goes in quotes, with each " doubled'
            ) from None
