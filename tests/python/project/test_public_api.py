"""What is public stays for good, so every name and signature is pinned in public_api.txt.

After adding to the API, run this file as a script to write that again.
"""

import importlib
import inspect
from pathlib import Path

import typer.main

from regard.cli import _app

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "",
    ".torch",
    ".transformers",
    ".distributed",
    ".flash_attn",
    ".sentence_transformers",
    ".onnx",
]


def signature(function):
    full = inspect.signature(function)
    own = [each.replace(annotation=each.empty) for each in full.parameters.values()]
    return full.replace(
        parameters=[each for each in own if each.name[0] != "_"], return_annotation=full.empty
    )


def members(path, kind):
    for name in sorted({*vars(kind), *vars(kind).get("__annotations__", ())}):
        if name[0] != "_" or name in ("__init__", "__and__", "__or__"):
            member = getattr(kind, name, None)
            yield f"{path}.{name}{signature(member) if callable(member) else ''}"


def surface():
    for module in (importlib.import_module(f"regard{name}") for name in MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield f"{path}{signature(value) if inspect.isfunction(value) else ''}"
            if inspect.isclass(value):
                yield from members(path, value)
    for name, command in typer.main.get_command(_app).commands.items():
        flags = [flag for each in command.params for flag in each.opts + each.secondary_opts]
        yield f"$ regard {name} {' '.join(flags)}".strip()


def test_the_public_api_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
