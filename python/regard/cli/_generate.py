"""`regard generate`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from regard._model.model import DEFAULT_MAX_TOKENS
from regard._text_files import read_text
from regard.cli._shared import (
    Encoding,
    ModelName,
    Quantize,
    Revision,
    TokenizerName,
    WeightType,
    check_output,
    counted,
    harmless,
    load_model,
    note,
    progress_bar,
)


def generate(
    name: ModelName,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or to answer.")] = "",
    file: Annotated[
        Path | None,
        typer.Option(help="A text that goes before PROMPT. - is the standard input."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most to make.")] = DEFAULT_MAX_TOKENS,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample from the tokens with this share.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--no-chat", help="Use the chat template. Default: if there is one."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message for the template.")] = None,
    cache_dtype: Annotated[
        str | None,
        typer.Option(
            help="float32, bfloat16, float16 or int8. Default: float32, or float16 if quantised."
        ),
    ] = None,
    window: Annotated[
        int | None, typer.Option(help="Keep only so many tokens, the first and the recent ones.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(help="Let attention skip this much of each token's weight.")
    ] = 0.0,
    save_context: Annotated[
        Path | None, typer.Option(help="Save the prompt's cache in this file.")
    ] = None,
    context: Annotated[
        Path | None, typer.Option(help="Go on from a saved prompt, without reading it again.")
    ] = None,
    encoding: Encoding = "utf-8",
    dtype: WeightType = None,
    quantize: Quantize = None,
    revision: Revision = None,
    tokenizer: TokenizerName = None,
) -> None:
    """Continue a text, or answer it with a chat model."""
    check_output("--save-context", save_context, file)
    document = "" if file is None else read_text(file, encoding)
    if not prompt and not document and context is None:
        raise ValueError("there is no text: give a PROMPT, a --file or a --context")
    model = load_model(name, dtype=dtype, quantize=quantize, revision=revision, tokenizer=tokenizer)
    model.encode("")  # Loads the tokenizer, which is not part of the times below.
    started = time.perf_counter()
    generation = model._generation(
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        chat=chat,
        system=system,
        cache_dtype=cache_dtype,
        window=window,
        tolerance=tolerance,
        context=context,
        save_context=save_context,
        document=document,
    )
    if temperature == 0 and (top_k, top_p, seed) != (None, 1, None):
        note("Without a --temperature, --top-k, --top-p and --seed have no effect.")
    length = len(generation.prompt)
    with progress_bar() as progress:
        task = progress.add_task("Reading", total=length, completed=generation.skipped)
        for done in generation.read():
            progress.update(task, completed=done)
    read = time.perf_counter()

    try:
        for piece in generation.pieces():
            sys.stdout.write(harmless(piece) if sys.stdout.isatty() else piece)
            sys.stdout.flush()
    finally:
        if generation.generated:
            print()
    report = f"Read {counted(length - generation.skipped, 'token')} in {read - started:.2f} s"
    if context is not None:
        report += f", after {generation.skipped:,} from the context"
    if generation.generated:
        report += f". Made {generation.generated:,} in {time.perf_counter() - read:.2f} s"
    if (skips := generation.report).tiles:
        report += f". Skipped {skips.skipped / skips.tiles:.0%} of the tiles"
        report += f", and at most {skips.bound:.2g} of a token's weight"
    if window is None and length + generation.generated > model.info.max_length:
        report += f". The model's window of {model.info.max_length:,} tokens is full"
    note(report + ".")
