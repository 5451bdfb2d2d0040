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

_Row = tuple[int, list[str]]

csv.field_size_limit(2**31 - 1)


def _rows(lines: list[str], separator: str) -> list[_Row]:
    """Those that are not blank, each with the count of lines up to its end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(end, row) for end, row in rows if any(row)]


def _width(row: list[str]) -> int:
    """pandas leaves the header of its index empty."""
    return sum(map(bool, row)) + (len(row) > 1 and not row[0] and all(row[1:]))


def _place_of(field: str, row: list[str]) -> int | None:
    folded = [cell.casefold() for cell in row]
    if field in row:
        return row.index(field)
    return folded.index(field.casefold()) if field.casefold() in folded else None


def _header_of_columns(rows: list[_Row], field: str) -> _Row | None:
    """If these rows are a table of several columns. A title has fewer cells than the header."""
    usual = statistics.mode(len(row) for _, row in reversed(rows)) if rows else 0
    wider, most = [], 1  # Than all rows before them.
    for end, row in rows[:_MOST_TITLE_ROWS]:
        if _width(row) > most:
            wider.append((end, row))
            most = _width(row)
    named = [each for each in wider if _place_of(field, each[1]) is not None]
    is_table = usual > 1 and 2 * sum(len(row) == usual for _, row in rows) >= len(rows)
    fitting = [each for each in wider if is_table and len(each[1]) == usual]
    return next(iter(named or fitting[-1:]), None)


def _header_of_one_column(rows: list[_Row], field: str) -> _Row | None:
    """It has the field's name, and comes first or after a blank row."""
    for at, (end, row) in enumerate(rows[:_MOST_TITLE_ROWS]):
        if _place_of(field, row) == 0 and (at == 0 or end > rows[at - 1][0] + 1):
            return end, row
    return None


def _find_header(sample: list[str], separators: str, field: str) -> tuple[str, int, list[str]]:
    headers = [(x, _header_of_columns(_rows(sample, x), field)) for x in separators]
    tables = [(separator, *header) for separator, header in headers if header]
    tables.sort(key=lambda table: (_place_of(field, table[2]) is None, table[1], -len(table[2])))
    lone = _rows(sample, _NO_SEPARATOR)
    named = _header_of_one_column(lone, field)
    if tables:
        _, end, cells = tables[0]
        if _place_of(field, cells) is not None or not (named and named[0] < end):
            return tables[0]
    return _NO_SEPARATOR, *(named or next(iter(lone), (0, [])))


def _is_whole_row(line: str) -> bool:
    try:
        next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True), None)
    except csv.Error:
        return False
    return True


class Table:
    """Titles and blank rows may stand above its header."""

    def __init__(self, name: str, lines: Iterator[str], field: str | None) -> None:
        self._name = name
        sample = list(itertools.islice(lines, _SAMPLE_LINES))
        separators = _SEPARATORS
        if sample and (declared := re.fullmatch(r'"?sep=([^"\s]|\t)"?\s*', sample[0])):  # Excel's.
            separators, sample[0] = declared[1], "\n"
        found = _find_header(sample, separators, "text" if field is None else field)
        self._separator, self._header_end, self.columns = found
        self.has_title = any(map(str.strip, sample[: max(self._header_end - 1, 0)]))
        place = None if field is None else _place_of(field, self.columns)
        filled = [at for at, cell in enumerate(self.columns) if cell]
        if place is None and filled and (field is not None or len(filled) > 1):
            listed = ", ".join(repr(self.columns[at][:40]) for at in filled[:40])
            where = f" on line {self._header_end}" * self.has_title
            raise ValueError(
                f"{name} has the columns {listed}{where}: name one of them with --field"
            )
        self._place = next(iter(filled), 0) if place is None else place
        self.field = self.columns[self._place] if self.columns else ""
        self._lines = itertools.chain(sample[self._header_end :], lines)
        self._within_row = False

    def _quoted(self) -> Iterator[str]:
        """Most files with tabs quote nothing, so a " in them may be just text. It is, if the line
        is no row otherwise, and both it and the next have all their cells."""
        tabs = len(self.columns) - 1
        for line, following in itertools.pairwise(itertools.chain(self._lines, ["\t" * tabs])):
            is_raw = not self._within_row and '"' in line and not _is_whole_row(line)
            self._within_row = True
            if is_raw and line.count("\t") == following.count("\t") == tabs:
                cells = line.removesuffix("\n").replace('"', '""').split("\t")
                yield "\t".join(f'"{cell}"' for cell in cells)
            else:
                yield line

    def rows(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each with the line that it begins on, and its text."""
        lines = self._quoted() if self._separator == "\t" else self._lines
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        line = self._header_end + 1
        try:
            for row in reader:
                cells = len(self.columns)
                if any(row[cells:]) or (len(row) <= self._place and any(map(str.strip, row))):
                    raise csv.Error(f"it has {len(row)} cells, and the header has {cells}")
                yield line, row[self._place].strip() if len(row) > self._place else "", row
                line, self._within_row = self._header_end + reader.line_num + 1, False
        except csv.Error as error:
            cause = str(error).replace("'\0' expected", "a line's end expected")
            raise ValueError(
                f"line {line} of {self._name} is not a row of the table ({cause}): a cell with a "
                'separator, a line break or a " goes in quotes, with each " doubled'
            ) from None
