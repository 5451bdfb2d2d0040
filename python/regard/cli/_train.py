"""`regard train`."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from regard._text_files import read_text
from regard.cli._shared import Encoding, harmless, note, progress_bar

if TYPE_CHECKING:
    from regard._model.training import Run


def _setting(text: str, default: float, least: int = 1, most: int = 2**31 - 1) -> Any:
    return typer.Option(min=least, max=most, help=f"{text} Default: {default}.")


def run_to_end(run: Run, checkpoint_every: int) -> None:
    steps = run.settings.steps
    losses = []
    with progress_bar() as progress:
        task = progress.add_task("Training", total=steps, completed=run.steps_done)
        while run.steps_done < steps:
            losses.append(run.step())
            progress.update(task, completed=run.steps_done, description=f"Loss {losses[-1]:.3f}")
            if run.steps_done % checkpoint_every == 0 or run.steps_done == steps:
                run.save()
                print(
                    f"step {run.steps_done:>{len(str(steps))}}/{steps}  "
                    f"training loss {statistics.fmean(losses):.4f}  "
                    f"held-out loss {run.held_out_loss():.4f}",
                    flush=True,
                )
                losses.clear()


def train(
    text: Annotated[Path, typer.Argument(help="A text file. - is the standard input.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The model's folder. Default: TEXT's name + -model."),
    ] = None,
    steps: Annotated[int | None, _setting("In all.", 1000)] = None,
    layers: Annotated[int | None, _setting("Blocks.", 4)] = None,
    width: Annotated[int | None, _setting("Of a token's state.", 128)] = None,
    heads: Annotated[int | None, _setting("In each block.", 4)] = None,
    length: Annotated[int | None, _setting("The model's window, in tokens.", 256)] = None,
    batch: Annotated[int | None, _setting("Windows in a step.", 8, most=65536)] = None,
    vocabulary: Annotated[int | None, _setting("The most tokens; 256 is bytes.", 1024, 256)] = None,
    learning_rate: Annotated[float | None, _setting("At its highest.", 0.003, 0)] = None,
    seed: Annotated[int | None, _setting("Of the initial weights and the batches.", 0, 0)] = None,
    checkpoint_every: Annotated[
        int, typer.Option(min=1, help="Steps between reports and checkpoints.")
    ] = 100,
    encoding: Encoding = "utf-8",
) -> None:
    """Train a small language model on a text. Run it again to go on from its last checkpoint."""
    from regard._model.training import Run

    chosen = {
        "steps": steps,
        "layers": layers,
        "width": width,
        "heads": heads,
        "length": length,
        "batch": batch,
        "vocabulary": vocabulary,
        "learning_rate": learning_rate,
        "seed": seed,
    }
    folder = output or Path(f"{'input' if str(text) == '-' else text.stem}-model")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--output is the file {str(folder)!r}, expected a folder")
    given = {name: value for name, value in chosen.items() if value is not None}
    run = Run(read_text(text, encoding), folder, given)
    if run.steps_done < run.settings.steps:
        run.save()  # A folder that cannot be written fails now.
    else:
        run.mend()
    note(f"{len(run.training):,} tokens to train on, and {len(run.held_out):,} held out.")
    if run.steps_done:
        note(f"Resuming from the checkpoint at step {run.steps_done} of {run.settings.steps}.")
    try:
        run_to_end(run, checkpoint_every)
    except KeyboardInterrupt:
        run.save()
        note(f"Stopped and saved at step {run.steps_done}. The same command goes on from there.")
        raise
    print(harmless(f"The model is in {folder}"))
