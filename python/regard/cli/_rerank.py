"""`regard rerank`."""

import json
import time
from typing import Annotated, Any

import numpy as np
import typer

from regard._scalars import text
from regard._text_files import open_text
from regard.cli._batches import Field, Places, RecordFile, batches
from regard.cli._records import Records
from regard.cli._shared import (
    Encoding,
    ModelName,
    Quantize,
    Revision,
    TokenizerName,
    WeightType,
    counted,
    load_model,
    note,
    progress_bar,
)


def _best(ranked: list[dict[str, Any]], top: int | None) -> list[dict[str, Any]]:
    return sorted(ranked, key=lambda record: -record["score"])[:top]


def rerank(
    name: ModelName,
    query: Annotated[str, typer.Argument(help="What the texts are to answer.")],
    file: RecordFile,
    top: Annotated[int | None, typer.Option(min=1, help="Print only so many.")] = None,
    field: Field = None,
    encoding: Encoding = "utf-8",
    dtype: WeightType = None,
    quantize: Quantize = None,
    revision: Revision = None,
    tokenizer: TokenizerName = None,
) -> None:
    """Score each line or record of a file for a query. Prints JSON Lines, the best first."""
    text("rerank", "QUERY", query)
    blank, cut, count = Places(), Places(), 0
    ranked: list[dict[str, Any]] = []
    with open_text(file, encoding) as source:
        records = Records(source, file.suffix.lower(), field)
        model = load_model(
            name, dtype=dtype, quantize=quantize, revision=revision, tokenizer=tokenizer
        )
        model._count_labels("rerank", only_one=True)
        started = time.perf_counter()
        with progress_bar() as progress:
            task = progress.add_task("Scoring", total=source.size)
            for batch in batches(records, blank, "score"):
                numbers, texts, members = zip(*batch, strict=True)
                pairs = [(query, each) for each in texts]
                scores, too_long = model._classify(pairs, f"{source.name}: {records.unit}", numbers)
                if not np.isfinite(scores).all():
                    raise ValueError("the model gave a score that is NaN or infinite")
                cut.add(too_long)
                count += len(batch)
                ranked += (
                    x | {"score": float(f"{y:.9g}")}
                    for x, (y,) in zip(members, scores, strict=True)
                )
                if top is not None:
                    ranked = _best(ranked, top)
                progress.update(task, completed=source.position)
    for record in _best(ranked, top):
        print(json.dumps(record))
    note(
        f"Scored {counted(count, 'text')} in {time.perf_counter() - started:.1f} s. "
        f"{cut.count:,} cut to fit the model{cut.named(records.unit)}."
    )
    if blank.count:
        note(f"Skipped {counted(blank.count, 'blank line')}{blank.named('line')}.")
