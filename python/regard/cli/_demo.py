"""`regard demo`: a pretrained model that runs wholly in Regard."""

import importlib.resources
import tempfile
import textwrap
import time
from pathlib import Path

import regard
from regard.cli._shared import harmless, load_model, note

_MODEL = "openai-community/gpt2"
_QUESTION = " The keeper of the tide station"


def demo_text() -> str:
    return importlib.resources.files("regard.cli").joinpath("demo.txt").read_text("utf-8")


def _show(title: str, text: str) -> None:
    print(
        textwrap.fill(harmless(text), 96, initial_indent=f"{title:<15}", subsequent_indent=" " * 15)
    )


def _generate(model: regard.Model) -> None:
    story = model.decode(model.encode(demo_text())[:960])
    story = story[: story.rindex(".") + 1]
    with tempfile.TemporaryDirectory() as folder:
        context = Path(folder, "story.context")
        model.generate(story, max_tokens=0, save_context=context)
        started = time.perf_counter()
        model.generate(story + _QUESTION, max_tokens=1)
        read = time.perf_counter()
        generation = model._generation(
            _QUESTION, max_tokens=40, temperature=0.7, seed=1, context=context
        )
        pieces = generation.pieces()
        text = next(pieces, "")
        first = time.perf_counter()
        text += "".join(pieces)
        rate = (generation.generated - 1) / (time.perf_counter() - first)
    _show("Reading", f"{len(generation.prompt):,} tokens of a story in {read - started:.2f} s")
    _show("Saved context", f"the same in {first - read:.2f} s")
    _show("Writing", f"{rate:.0f} tokens a second: ...{_QUESTION}{text}")


def demo() -> None:
    """Run GPT-2 in Regard: read a story, save it as a context, and go on writing."""
    cpu = regard.cpu_info()
    note(f"Loading {_MODEL} (550 MB to download the first time)")
    model = load_model(_MODEL)
    _show("Model", f"{_MODEL}, {model.info.weight_bytes / 1e6:.0f} MB")
    _show("Path", f"{cpu.isa} on {cpu.name}, {cpu.threads} threads")
    _generate(model)
