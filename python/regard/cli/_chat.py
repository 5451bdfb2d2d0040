"""`regard chat`."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from regard._model.controls import Controls
from regard.cli._shared import (
    CacheType,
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
    harmless,
    load_model,
    note,
    write_piece,
)

_HELP = "A line that ends in \\ goes on. Ctrl-C stops a reply, /save FILE saves, and /exit ends."


def _messages() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        importlib.import_module("readline")  # With it, `input` has editing and a history.
    lines: list[str] = []
    while True:
        try:
            line = input(("… " if lines else "> ") if is_typed else "")
        except (EOFError, KeyboardInterrupt):
            return
        line = line.removeprefix("\ufeff").removesuffix("\r")
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            message, lines = "\n".join(lines), []
            if message.strip():
                yield message


def chat(
    name: ModelName,
    conversation: Annotated[
        Path | None,
        typer.Option(help="Go on from this file if it exists, and save to it after each reply."),
    ] = None,
    system: System = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most in a reply.")] = 1024,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    seed: Seed = None,
    repetition_penalty: RepetitionPenalty = None,
    cache_dtype: CacheType = None,
    dtype: WeightType = None,
    quantize: Quantize = None,
    revision: Revision = None,
    tokenizer: TokenizerName = None,
) -> None:
    """Talk with a chat model. Each line is a message."""
    from regard._model.conversation import Conversation, check_conversation_file

    check_output("--conversation", conversation, None)
    if conversation is not None:
        check_conversation_file(conversation)
    controls = Controls(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        repetition_penalty=repetition_penalty,
    )
    model = load_model(name, dtype=dtype, quantize=quantize, revision=revision, tokenizer=tokenizer)
    talk = Conversation(model, controls, system, cache_dtype)
    if conversation is not None and conversation.exists() and conversation.stat().st_size > 0:
        talk.load(conversation)
        note(f"Going on after {counted(len(talk.messages) // 2, 'turn')}.")
        for message in talk.messages[-2:] if sys.stdin.isatty() else ():
            print(harmless(("> " if message["role"] == "user" else "") + message["content"]))
    if sys.stdin.isatty():
        note(_HELP)
    for line in _messages():
        command, _, rest = line.strip().partition(" ")
        if command == "/exit":
            break
        try:
            if command == "/save":
                if not rest:
                    raise ValueError("/save needs the name of a file")
                talk.save(Path(rest.strip()).expanduser())
                note(f"Saved. To go on later, give --conversation {rest.strip()}")
                continue
            with (
                contextlib.suppress(KeyboardInterrupt),
                contextlib.closing(talk.answer(line)) as reply,
            ):
                for piece in reply:
                    write_piece(piece)
            print(flush=True)
            if conversation is not None:
                talk.save(conversation)
        except (ValueError, OSError) as error:
            if not sys.stdin.isatty():
                raise
            note(f"error: {error}")  # Ending here would lose the turns.
