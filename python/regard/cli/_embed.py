"""`regard embed`."""

import io
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from regard import _core
from regard._outputs import check_replaceable
from regard._scalars import text
from regard._text_files import open_text
from regard.cli._batches import Field, Places, RecordFile, batches
from regard.cli._records import Records
from regard.cli._shared import (
    Encoding,
    ModelName,
    Quantize,
    Revision,
    TokenizerName,
    WeightType,
    check_output,
    counted,
    load_model,
    note,
    progress_bar,
)


def _npy_header(rows: int, width: int) -> bytes:
    """NumPy pads it so that its length does not depend on `rows`."""
    header = io.BytesIO()
    description = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(header, description)
    return header.getvalue()


def _json_line(record: dict[str, Any], row: NDArray[Any]) -> str:
    if not np.isfinite(row).all():
        raise ValueError("the model gave an embedding that is NaN or infinite")
    # Nine digits give every float32 back. In ASCII, no line holds what a terminal would obey.
    return json.dumps({**record, "embedding": [float(f"{x:.9g}") for x in row.tolist()]}) + "\n"


def _is_no_data_set(start: bytes) -> bool:
    """JSON Lines are also what people keep their texts in."""
    return b'"embedding": [' in start or not re.search(b'["{]', start[:16])


class _Output:
    """A file appears only when it is whole."""

    def __init__(self, path: Path | None) -> None:
        suffix = ".jsonl" if path is None else path.suffix.lower()
        if suffix not in (".npy", ".jsonl", ".ndjson"):
            raise ValueError(f"--output is {str(path)!r}, expected a name ending in .npy or .jsonl")
        self.as_array = suffix == ".npy"
        if path is not None and not self.as_array:
            check_replaceable(path, "an earlier output", _is_no_data_set)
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
    file: RecordFile,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .npy or .jsonl file. Default: print JSON Lines."),
    ] = None,
    prefix: Annotated[
        str | None,
        typer.Option(help='Goes before each text, such as "query: ". Default: the model\'s own.'),
    ] = None,
    field: Field = None,
    encoding: Encoding = "utf-8",
    dtype: WeightType = None,
    quantize: Quantize = None,
    revision: Revision = None,
    tokenizer: TokenizerName = None,
) -> None:
    """Embed each line or record of a file. Blank ones are skipped."""
    text("embed", "--prefix", prefix or "")
    blank, cut = Places(), Places()
    check_output("--output", output, file)
    with open_text(file, encoding) as source:
        out = _Output(output)
        records = Records(source, file.suffix.lower(), field)
        model = load_model(
            name, dtype=dtype, quantize=quantize, revision=revision, tokenizer=tokenizer
        )
        started = time.perf_counter()
        where = f"{source.name}: {records.unit}"
        with progress_bar(shown=output is not None or not sys.stdout.isatty()) as progress:
            task = progress.add_task("Embedding", total=source.size)
            for batch in batches(
                records, blank, None if out.as_array else "embedding", "write a .npy"
            ):
                numbers, texts, members = map(list, zip(*batch, strict=True))
                rows, too_long = model._embed(texts, prefix, where, numbers)
                cut.add(too_long)
                out.add(members, rows[:, : model.info.embedding_width])
                progress.update(
                    task, completed=source.position, description=counted(out.rows, "text")
                )
    if out.rows == 0 and output is not None and output.exists() and output.stat().st_size:
        raise ValueError(f"{source.name} has no text, so {str(output)!r} is left as it was")
    out.finish(model.info.embedding_width)
    note(
        f"Embedded {counted(out.rows, 'text')} in {time.perf_counter() - started:.1f} s. "
        f"{cut.count:,} cut to the model's length of {model.info.embedding_length:,} tokens"
        f"{cut.named(records.unit)}."
    )
    if blank.count:
        advice = " A .jsonl output keeps each text beside its vector." * out.as_array
        note(f"Skipped {counted(blank.count, 'blank line')}{blank.named('line')}.{advice}")
