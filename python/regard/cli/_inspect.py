"""`regard inspect`."""

import re
from pathlib import Path
from typing import Annotated

import typer

import regard
from regard._outputs import check_replaceable, write_file
from regard._report.inspecting import progress
from regard._report.report import is_report
from regard._text_files import read_text
from regard.cli._shared import (
    Encoding,
    ModelName,
    Quantize,
    Revision,
    TokenizerName,
    WeightType,
    check_output,
    load_model,
    note,
    progress_bar,
)

_COLUMNS = {
    "pair": "pair",
    "ablation": "ablation",
    "entropy": "entropy",
    "mean_distance": "distance",
    "previous_token": "previous",
    "duplicate_token": "duplicate",
    "induction": "induction",
}


def print_heads(heads: list[regard.HeadSummary]) -> None:
    columns = {key: title for key, title in _COLUMNS.items() if getattr(heads[0], key) is not None}
    print(f"{'head':<7}{'role':<24}" + "".join(f"{title:>10}" for title in columns.values()))
    for head in heads:
        cells = (f"{getattr(head, key):10.{4 if key == 'ablation' else 2}f}" for key in columns)
        print(f"{f'{head.layer}.{head.head}':<7}{head.role:<24}" + "".join(cells))


def _head(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)\.(\d+)", text)):
        raise ValueError(f"--detail is {text!r}, expected LAYER.HEAD, such as 5.5")
    return int(match[1]), int(match[2])


def inspect(
    name: ModelName,
    text: Annotated[str | None, typer.Option(help="The text to read.")] = None,
    file: Annotated[Path | None, typer.Option(help="Or a file. - is the standard input.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write the scores here. - prints them.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a page to explore here.")] = None,
    pair: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="WORD WORD",
            help="Rank heads by the weight from one word to another. it#2 is the second it.",
        ),
    ] = None,
    ablate: Annotated[
        bool, typer.Option("--ablate", help="Rank heads by what changes without each.")
    ] = False,
    detail: Annotated[
        list[str] | None,
        typer.Option(metavar="LAYER.HEAD", help="Keep its tokens in the page of a long text."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="A translation of the text, for the page to align with it.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=2, help="Read only so many.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the random tokens in the probes.")] = 0,
    encoding: Encoding = "utf-8",
    dtype: WeightType = None,
    quantize: Quantize = None,
    revision: Revision = None,
    tokenizer: TokenizerName = None,
) -> None:
    """Show what each attention head does with a text."""
    if (text is None) == (file is None):
        raise ValueError("give either --text or --file")
    chosen = [_head(each) for each in detail or []]
    prints_json = str(json) == "-"
    check_output("--json", None if prints_json else json, file)
    check_output("--html", html, file)
    for path in (None if prints_json else json, html):
        if path is not None:
            check_replaceable(path, "an earlier report", is_report)
    if json is not None and html is not None and json.resolve() == html.resolve():
        raise ValueError("--json and --html must be different files")
    text = text or (read_text(file, encoding) if file else "")
    model = load_model(name, dtype=dtype, quantize=quantize, revision=revision, tokenizer=tokenizer)
    with progress_bar() as bar:
        task = bar.add_task("Probing", total=None)
        progress.set(
            lambda what, done, total: bar.update(
                task, description=what, completed=done, total=total
            )
        )
        report = regard.inspect(
            model,
            text,
            pair=pair,
            ablate=ablate,
            detail=chosen,
            max_tokens=max_tokens,
            seed=seed,
            target=target,
        )
    if json is not None and not prints_json:
        write_file(json, report.to_json() + "\n")
    if html is not None:
        write_file(html, report.to_html())
    if prints_json:
        print(report.to_json())
    else:
        print_heads(sorted(report.heads, key=lambda head: -(head.pair or head.ablation or 0)))
    if html is not None:
        note(f"Open {html} in a browser.")
