"""`regard demo`: a pretrained model that runs wholly in Regard."""

import tempfile
import textwrap
import time
from pathlib import Path

import regard
from regard._model.demo import demo_text
from regard._model.folder import UnavailableError
from regard._outputs import check_replaceable, write_file
from regard._report.heads import ROLES
from regard._report.report import is_report
from regard.cli._inspect import print_heads
from regard.cli._shared import harmless, load_model, note
from regard.cli._train import run_to_end

_MODEL = "openai-community/gpt2"
_REPORT = Path("regard-report.html")
_QUESTION = " The keeper of the tide station"


def _show(title: str, text: str) -> None:
    print(
        textwrap.fill(harmless(text), 96, initial_indent=f"{title:<15}", subsequent_indent=" " * 15)
    )


def _generate(model: regard.Model) -> None:
    _show(
        f"In {model.info.quantization or 'float32'}",
        f"{model.info.weight_bytes / 1e6:.0f} MB of weights",
    )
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


def _best_of_each_role(report: regard.HeadReport, count: int) -> list[regard.HeadSummary]:
    def best(role: str, score: str) -> list[regard.HeadSummary]:
        own = [head for head in report.heads if head.role == role]
        return sorted(own, key=lambda head: -getattr(head, score))[:count]

    return [head for role, score in ROLES.items() for head in best(role, score)]


def _report(model: regard.Model) -> None:
    report = regard.inspect(model, demo_text(), max_tokens=min(model.info.max_length, 128))
    write_file(_REPORT, report.to_html())
    print()
    print_heads(_best_of_each_role(report, 2))
    print(harmless(f"\nTo see all {len(report.heads)} heads, open {_REPORT.absolute()}"))


def _train_tiny(folder: Path) -> regard.Model:
    from regard._model.training import Run

    settings = {"steps": 300, "layers": 2, "width": 64, "length": 96, "vocabulary": 300}
    run_to_end(Run(demo_text(), folder, settings), 100)
    model = regard.Model.load(folder)
    model._name = "A tiny model"
    return model


def demo() -> None:
    """Run GPT-2 in float32 and in int8, and write a report on its heads to regard-report.html."""
    check_replaceable(_REPORT, "an earlier report", is_report)
    cpu = regard.cpu_info()
    _show("Path", f"{cpu.isa} on {cpu.name}, {cpu.threads} threads")
    note(f"Loading {_MODEL} (550 MB to download the first time)")
    try:
        model = load_model(_MODEL)
    except UnavailableError:
        note("The Hugging Face Hub cannot be reached, so the demo trains a tiny model instead.")
        with tempfile.TemporaryDirectory() as folder:
            return _report(_train_tiny(Path(folder)))
    _show("Model", _MODEL)
    for each in (model, regard.Model.load(_MODEL, quantize="int8")):
        print()
        _generate(each)
    return _report(model)
