"""The `regard` command."""

import sys

import typer

import regard
from regard.cli._bench import bench
from regard.cli._demo import demo
from regard.cli._info import info

__all__ = ["main"]

_app = typer.Typer(
    help=f"Regard {regard.__version__}: exact attention for CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (info, bench, demo):
    _app.command()(_command)


def main() -> None:
    try:
        _app(prog_name="regard")
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"error: {str(error) or type(error).__name__}")
