"""Writing a file in one step, and never over one that is of another kind."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from regard import _core


def check_replaceable(path: bytes | Path, kind: str, is_of_kind: Callable[[bytes], bool]) -> None:
    """An output is easily given the name of an input. It may replace only an empty file, or an
    earlier one of its `kind`. `is_of_kind` gets its first 4 kB, and the rest of that line."""
    _core.ReplacingFile(os.fsencode(path))  # Fails now if it ever would.
    name = os.fsdecode(path)
    with contextlib.suppress(FileNotFoundError), Path(name).open("rb") as file:
        if (start := file.read(4096) + file.readline(1 << 26)) and not is_of_kind(start):
            raise ValueError(f"{name!r} exists and is not {kind}: choose another name")


def write_file(path: Path, text: str) -> None:
    file = _core.ReplacingFile(os.fsencode(path))
    file.write(0, text.encode())
    file.commit()
