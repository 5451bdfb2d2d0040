"""`regard generate`."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from regard._model.model import DEFAULT_MAX_TOKENS
from regard._text_files import read_text
from regard.cli._shared import (
    CacheType,
    Encoding,
    MinP,
    ModelName,
    Quantize,
    RepetitionPenalty,
    Revision,
    Seed,
    System,
    Temperature,
    TokenizerName,
    TopK,
    TopP,
    WeightType,
    check_output,
    counted,
    load_model,
    note,
    progress_bar,
    write_piece,
)


def _read_schema(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is not JSON: {error}") from None


def generate(
    name: ModelName,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or to answer.")] = "",
    file: Annotated[
        Path | None,
        typer.Option(help="A text that goes before PROMPT. - is the standard input."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The most to make.")] = DEFAULT_MAX_TOKENS,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    seed: Seed = None,
    repetition_penalty: RepetitionPenalty = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="End before this text. It may be given again.")
    ] = None,
    json_schema: Annotated[
        Path | None, typer.Option(help="A file with a JSON schema that the text must fit.")
    ] = None,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--no-chat", help="Use the chat template. Default: if there is one."),
    ] = None,
    system: System = None,
    cache_dtype: CacheType = None,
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
    schema = None if json_schema is None else _read_schema(json_schema)
    model = load_model(name, dtype=dtype, quantize=quantize, revision=revision, tokenizer=tokenizer)
    model.encode("")  # Loads the tokenizer, which is not part of the times below.
    started = time.perf_counter()
    generation = model._generation(
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        repetition_penalty=repetition_penalty,
        stop=stop,
        json_schema=schema,
        chat=chat,
        system=system,
        cache_dtype=cache_dtype,
        window=window,
        tolerance=tolerance,
        context=context,
        save_context=save_context,
        document=document,
    )
    if temperature == 0 and (top_k, top_p, min_p, seed) != (None, 1, 0, None):
        note("Without a --temperature, --top-k, --top-p, --min-p and --seed have no effect.")
    length = len(generation.prompt)
    with progress_bar() as progress:
        task = progress.add_task("Reading", total=length, completed=generation.skipped)
        for done in generation.read():
            progress.update(task, completed=done)
    read = time.perf_counter()

    try:
        for piece in generation.pieces():
            write_piece(piece)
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
