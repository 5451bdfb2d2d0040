"""The quantised models of `regard bench`, and their table."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from regard._bench.quantised.rows import CONTESTS, Contest, Row

GROUP = "quantised"


def contests_named(name: str) -> list[Contest]:
    return [each for each in CONTESTS if name in (each.name, each.group, GROUP)]


def measure_contest(contest: Contest, seconds: float) -> Iterator[Row]:
    from regard._bench.quantised.embedding import measure_embedder
    from regard._bench.quantised.generating import measure_decoder
    from regard._bench.quantised.product import measure_product

    kinds = {"minilm": measure_embedder, "product": measure_product}
    return kinds.get(contest.group, measure_decoder)(contest, seconds)


def print_rows(console: Console, rows: list[Row]) -> None:
    console.width = max(console.width, 130)
    table = Table("model", "weights", "measure", box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("Regard", justify="right")
    table.add_column("beside")
    failures = {}
    for row in rows:
        beside = [f"{share:.0%} {name}" for name, share in row.details.items()]
        for name, figure in reversed(row.peers.items()):
            if isinstance(figure, str):
                failures[name] = figure
            else:
                beside.insert(0, f"{row.own / figure:.2f}× {name} ({figure:.5g})")
        spread = "" if row.spread is None else f" +{row.spread:.0%}"
        own = f"{row.own:.5g} {row.unit}{spread}"
        table.add_row(row.model, row.weights, row.measure, own, ", ".join(beside))
    console.print(table)
    console.print("Best times; + is the median's distance above. Ratios are Regard's over theirs.")
    for name, error in failures.items():
        console.print(f"{name} {error}")
