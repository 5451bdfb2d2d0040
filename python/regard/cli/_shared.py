"""What the commands on models have in common."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

import regard
from regard import _core

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A folder or a GGUF file, on the disk or on the Hugging Face Hub."
    ),
]
Encoding = Annotated[str, typer.Option(help="Of a file without a byte order mark.")]
WeightType = Annotated[
    str | None,
    typer.Option(help="Keep the weights as float32, bfloat16 or float16. Default: as stored."),
]
Quantize = Annotated[
    str | None,
    typer.Option(help="int8 or int4: quantise the weights as they load. Default: exact."),
]
Revision = Annotated[str | None, typer.Option(help="A branch, a tag or a commit on the Hub.")]
TokenizerName = Annotated[
    str | None,
    typer.Option(help="A folder, a tokenizer.json or a name on the Hub. Default: the model's own."),
]
CacheType = Annotated[
    str | None,
    typer.Option(
        help="float32, bfloat16, float16 or int8. Default: float32, or float16 if quantised."
    ),
]
Temperature = Annotated[float, typer.Option(help="0 takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many tokens.")]
TopP = Annotated[float, typer.Option(help="Sample from the tokens with this share.")]
MinP = Annotated[
    float, typer.Option(help="Sample from the tokens with this share of the likeliest's chance.")
]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
RepetitionPenalty = Annotated[
    float | None,
    typer.Option(help="Above 1, earlier tokens are less likely. Default: the model's."),
]
System = Annotated[str | None, typer.Option(help="A system message for the chat template.")]

_CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """With the characters that a terminal would obey written out."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write_piece(piece: str) -> None:
    sys.stdout.write(harmless(piece) if sys.stdout.isatty() else piece)
    sys.stdout.flush()


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def progress_bar(*, shown: bool = True, **options: Any) -> Progress:
    """It is drawn only on a terminal, and leaves nothing behind."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
        disable=not (shown and console.is_terminal),
        **options,
    )


def check_output(flag: str, path: Path | None, source: Path | None) -> None:
    """Fails now if writing to `path` ever would, or would replace `source`."""
    if path is None:
        return
    given = f"{flag} is {str(path)!r}"
    # A flag whose value was left out takes the next flag for it.
    if str(path).startswith("-") or (path.exists() and not path.is_file()):
        raise ValueError(f"{given}, expected the name of a regular file")
    if source is not None and path.exists():
        read = os.fstat(sys.stdin.fileno()) if str(source) == "-" else source.stat()
        if os.path.samestat(read, path.stat()):
            raise ValueError(f"{given}, which is the input")
    _core.ReplacingFile(os.fsencode(path))


def load_model(name: str, **options: str | None) -> regard.Model:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return regard.Model.load(name, **options)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
