"""The `regard` command."""

import io
import sys
import warnings
from typing import Annotated

import typer

import regard
from regard.cli._bench import bench
from regard.cli._chat import chat
from regard.cli._demo import demo
from regard.cli._embed import embed
from regard.cli._generate import generate
from regard.cli._info import info
from regard.cli._inspect import inspect
from regard.cli._rerank import rerank
from regard.cli._serve import serve
from regard.cli._shared import harmless, note
from regard.cli._train import train

__all__ = ["main"]

_app = typer.Typer(
    help=f"Regard {regard.__version__}: exact attention for CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (embed, rerank, generate, chat, serve, train, inspect, info, bench, demo):
    _app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"regard {regard.__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write in any script.
    try:
        _app(prog_name="regard")
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(harmless(f"error: {str(error) or type(error).__name__}"))
