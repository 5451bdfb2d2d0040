"""`regard embed`."""

import io
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from regard import _core
from regard._model.model import TEXTS_AT_ONCE
from regard._scalars import text
from regard._text_files import TextFile, open_text
from regard.cli._shared import (
    Encoding,
    ModelName,
    WeightType,
    check_output,
    counted,
    load_model,
    note,
    progress_bar,
)

_JSON_LINES = (".jsonl", ".ndjson", ".json")


def _npy_header(rows: int, width: int) -> bytes:
    """NumPy pads it so that its length does not depend on `rows`."""
    header = io.BytesIO()
    description = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


def _check_kept(place: str, record: dict[str, Any]) -> None:
    """Refuses a record that JSON Lines could not give back whole."""
    if "embedding" in record:
        raise ValueError(f'{place} has the key "embedding" already: rename it, or write a .npy')
    try:
        json.dumps(record, allow_nan=False)
    except ValueError:
        raise ValueError(f"{place} has a number that is NaN or too large: write a .npy") from None


def _json_line(record: dict[str, Any], row: NDArray[Any]) -> str:
    if not np.isfinite(row).all():
        raise ValueError("the model gave an embedding that is NaN or infinite")
    # Nine digits give every float32 back. In ASCII, no line holds what a terminal would obey.
    return json.dumps({**record, "embedding": [float(f"{x:.9g}") for x in row.tolist()]}) + "\n"


class _Output:
    """A file appears only when it is whole."""

    def __init__(self, path: Path | None) -> None:
        suffix = ".jsonl" if path is None else path.suffix.lower()
        if suffix not in (".npy", ".jsonl", ".ndjson"):
            raise ValueError(f"--output is {str(path)!r}, expected a name ending in .npy or .jsonl")
        self.as_array = suffix == ".npy"
        self._file = None if path is None else _core.ReplacingFile(os.fsencode(path))
        self._bytes = 0
        self.rows = 0

    def _write(self, data: bytes) -> None:
        if self._file is None:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        else:
            self._file.write(self._bytes, data)
        self._bytes += len(data)

    def add(self, records: list[dict[str, Any]], rows: NDArray[Any]) -> None:
        if not self.as_array:
            self._write("".join(map(_json_line, records, rows)).encode())
        else:
            self._bytes = self._bytes or len(_npy_header(0, rows.shape[1]))
            self._write(rows.tobytes())
        self.rows += len(rows)

    def finish(self, width: int) -> None:
        if self._file is not None:
            if self.as_array:
                self._file.write(0, _npy_header(self.rows, width))
            self._file.commit()


def embed(
    name: ModelName,
    file: Annotated[
        Path,
        typer.Argument(help="One text a line, or JSON Lines (.jsonl). - is the standard input."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .npy or .jsonl file. Default: print JSON Lines."),
    ] = None,
    prefix: Annotated[str, typer.Option(help='Goes before each text, such as "query: ".')] = "",
    field: Annotated[
        str | None,
        typer.Option(help="Read FILE as JSON Lines, with the text under this key. Default: text."),
    ] = None,
    encoding: Encoding = "utf-8",
    dtype: WeightType = None,
) -> None:
    """Embed each line of a file. Blank lines are skipped."""
    text("embed", "--prefix", prefix)
    is_json = field is not None or file.suffix.lower() in _JSON_LINES
    key = "text" if field is None else field
    blank = cut = 0

    def records(source: TextFile, keeps: bool) -> Iterator[tuple[int, dict[str, Any]]]:
        nonlocal blank
        for number, line in source.lines():
            if not (line := line.strip()):
                blank += 1
                continue
            record = source.record(number, line, key) if is_json else {key: line}
            if is_json and keeps:
                _check_kept(f"line {number} of {source.name}", record)
            yield number, record

    check_output("--output", output, file)
    with open_text(file, encoding) as source:
        out = _Output(output)
        model = load_model(name, dtype)
        started = time.perf_counter()
        waiting = records(source, keeps=not out.as_array)
        with progress_bar(shown=output is not None or not sys.stdout.isatty()) as progress:
            task = progress.add_task("Embedding", total=source.size)
            while batch := list(itertools.islice(waiting, TEXTS_AT_ONCE)):
                texts, numbers = [record[key] for _, record in batch], [at for at, _ in batch]
                rows, more = model._embed(texts, prefix, f"{source.name}: line", numbers)
                cut += more
                out.add([record for _, record in batch], rows)
                progress.update(
                    task, completed=source.position, description=counted(out.rows, "text")
                )
    out.finish(model.info.width)
    note(
        f"Embedded {counted(out.rows, 'text')} in {time.perf_counter() - started:.1f} s. "
        f"{cut:,} cut to the model's length of {model._tokens.embedding_length:,} tokens."
        + (f" Skipped {counted(blank, 'blank line')}." if blank else "")
    )
