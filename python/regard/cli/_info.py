"""`regard info`."""

import dataclasses
import json
from typing import Annotated

import typer

import regard


def info(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show the CPU, the vector path in use and the number of threads."""
    cpu = regard.cpu_info()
    if as_json:
        print(json.dumps({"version": regard.__version__, **dataclasses.asdict(cpu)}, indent=2))
        return
    print(f"Regard   {regard.__version__}")
    print(f"CPU      {cpu.name}")
    print(f"Path     {cpu.isa} (available: {', '.join(cpu.available)})")
    print(f"Threads  {cpu.threads}")
