"""The text that the demo and the benchmarks read."""

import importlib.resources


def demo_text() -> str:
    return importlib.resources.files("regard._model").joinpath("demo.txt").read_text("utf-8")
