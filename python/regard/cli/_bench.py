"""`regard bench`: its arguments, and its table."""

import dataclasses
import enum
import importlib.util
import itertools
import json
import statistics
from collections.abc import Iterator
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

import regard
from regard._bench.measure import INT8, PAGED, ROUNDED, WITHOUT_DROPOUT, PeerResult, Result, measure
from regard._bench.quantised.rows import Row
from regard._bench.tasks import SAVED_CONTEXT, TASKS, Task, check_type
from regard._bench.workloads import WORKLOADS, Workload
from regard.cli._bench_quantised import GROUP, contests_named, measure_contest, print_rows
from regard.cli._shared import progress_bar

_PEERS = {
    "pytorch": [],
    "flex": [],
    "onnxruntime": ["onnxruntime", "onnx"],
    "openvino": ["openvino"],
}
"""With the packages that each needs besides torch."""
_BEST = "the best peer"


class DType(enum.StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT64 = "float64"


def _named_workloads(names: list[str]) -> list[Workload | Task]:
    every: list[Workload | Task] = [*WORKLOADS, *TASKS]
    chosen = []
    for name in names:
        matches = [work for work in every if name in (work.name, work.group)]
        if not matches:
            known = dict.fromkeys([*(work.name for work in every), *(work.group for work in every)])
            raise ValueError(
                f"the workload is {name!r}, expected one of {', '.join([*known, GROUP])}"
            )
        chosen += matches
    return list(dict.fromkeys(chosen))


def _custom_workload(shape: str, causal: bool, window: int | None) -> Workload:
    fields = shape.split(",")
    if len(fields) != 6 or not all(
        field.strip().isdecimal() and int(field) > 0 for field in fields
    ):
        raise ValueError(f"--shape is {shape!r}, expected six positive integers: B,H,Hkv,Lq,Lk,D")
    batch, heads, kv_heads, query_len, key_len, head_dim = map(int, fields)
    causal = causal or window is not None
    return Workload(
        "custom",
        batch,
        heads,
        kv_heads,
        query_len,
        key_len,
        head_dim,
        causal,
        window,
        group="custom",
    )


def _chosen_peers(text: str | None) -> list[str]:
    missing = {
        peer: [name for name in ("torch", *packages) if importlib.util.find_spec(name) is None]
        for peer, packages in _PEERS.items()
    }
    if text is None:
        return [peer for peer in _PEERS if not missing[peer]]
    peers = [] if text == "none" else list(dict.fromkeys(text.split(",")))
    for peer in peers:
        if peer not in _PEERS:
            raise ValueError(f"--peers is {text!r}, expected none or some of {','.join(_PEERS)}")
        if missing[peer]:
            raise ValueError(f"--peers is {text!r}, but {missing[peer][0]} is not installed")
    return peers


def _geometric_means(results: list[Result], peers: list[str]) -> dict[str, dict[str, float]]:
    """By group and peer, where the peer ran all of the group's workloads."""
    means: dict[str, dict[str, float]] = {}
    rivals = {peer: [peer] for peer in peers} | ({_BEST: peers} if len(peers) > 1 else {})
    for group, name in itertools.product(("prefill", "training", "dropout"), rivals):
        ratios = [
            min(timed)
            for row in results
            if row.workload.group == group
            and (timed := [ratio for peer in rivals[name] if (ratio := row.peers[peer].ratio)])
        ]
        if len(ratios) == sum(work.group == group for work in WORKLOADS):
            means.setdefault(group, {})[name] = statistics.geometric_mean(ratios)
    return means


def _ratio_cell(peer: PeerResult) -> str:
    return "not run" if peer.ratio is None else f"{peer.ratio:.2f}× +{peer.spread:.0%}"


def _notes(results: list[Result], means: dict[str, dict[str, float]]) -> Iterator[str]:
    yield "Best times; + is the median's distance above. Over 1× Regard is faster."
    for group, ratios in means.items():
        for peer, mean in ratios.items():
            yield f"Geometric mean of {group} against {peer}: {mean:.2f}×"
    failures: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for name, peer_result in result.peers.items():
            if peer_result.error:
                failures.setdefault((name, peer_result.error), []).append(result.workload.name)
            elif name == WITHOUT_DROPOUT and peer_result.ratio:
                cost = 1 / peer_result.ratio
                yield f"{result.workload.name} takes {cost:.2f}× its time without dropout"
            elif name == SAVED_CONTEXT and peer_result.ratio:
                gain = 1 / peer_result.ratio
                yield f"{result.workload.name} is {gain:.1f}× as fast from a saved context"
    for result in results:
        if PAGED in result.peers:
            paged, int8, rounded = (result.peers[name].ratio for name in (PAGED, INT8, ROUNDED))
            yield (
                f"{result.workload.name} takes {paged:.2f}× its time from a KVCache, "
                f"{int8:.2f}× from one in int8, and {rounded:.2f}× with precision=int8 too"
            )
        elif ROUNDED in result.peers and (ratio := result.peers[ROUNDED].ratio):
            yield f"{result.workload.name} is {1 / ratio:.2f}× as fast with precision=int8"
    for (name, error), workloads in failures.items():
        yield f"{name} on {', '.join(workloads)}: {error}"


def _print_table(console: Console, results: list[Result], peers: list[str]) -> None:
    console.width = max(console.width, 60 + 15 * len(peers))  # Narrower, the figures would wrap.
    table = Table("workload", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("ms", "speed", "of limit", *(f"vs {peer}" for peer in peers)):
        table.add_column(title, justify="right")
    for result in results:
        table.add_row(
            result.workload.name,
            f"{result.seconds * 1e3:.4g} +{result.spread:.0%}",
            f"{result.speed:.1f} {result.unit}",
            f"{result.share_of_limit:.0%}",
            *(_ratio_cell(result.peers[peer]) for peer in peers),
        )
    console.print(table)
    for note in _notes(results, _geometric_means(results, peers)):
        console.print(note)


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[WORKLOAD]...",
            help="Names, or groups: prefill, masked, additive, decoding, training and dropout, "
            "which are the default; linear; models, which downloads some; and quantised, or its "
            "parts smollm2, llama1b, minilm and product, beside llama.cpp and ONNX Runtime.",
        ),
    ] = None,
    shape: Annotated[
        str | None, typer.Option(metavar="B,H,Hkv,Lq,Lk,D", help="Time your own shape.")
    ] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Make your shape causal.")] = False,
    window: Annotated[
        int | None, typer.Option(min=1, help="Make your shape causal over this many keys.")
    ] = None,
    backward: Annotated[
        bool, typer.Option("--backward", help="Time your shape's backward pass too.")
    ] = False,
    dtype: Annotated[DType, typer.Option(help="Of q, k and v, or of the weights.")] = DType.FLOAT32,
    peers: Annotated[
        str | None,
        typer.Option(help=f"none, or some of {','.join(_PEERS)}. Default: all that are installed."),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads for every contestant.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time to spend on each workload.")] = 4.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time Regard against the hardware's limits and each installed peer."""
    if shape is None and (causal or window or backward):
        raise ValueError(
            "--causal, --window and --backward describe your shape, so they need --shape"
        )
    contests = list(dict.fromkeys(each for name in names or [] for each in contests_named(name)))
    workloads = _named_workloads([name for name in names or [] if not contests_named(name)])
    if shape is not None:
        workloads.append(
            dataclasses.replace(_custom_workload(shape, causal, window), backward=backward)
        )
    if not workloads and not contests:
        workloads = list(WORKLOADS)
    for work in workloads:
        if isinstance(work, Task):
            check_type(work, dtype.value)
    chosen = _chosen_peers(peers)
    if threads is not None:
        regard.set_num_threads(threads)
    cpu = regard.cpu_info()
    header = {
        "version": regard.__version__,
        "cpu": cpu.name,
        "isa": cpu.isa,
        "threads": cpu.threads,
        "dtype": dtype.value,
    }
    if chosen and workloads:
        from regard._torch.peers import start_torch

        header["torch"] = start_torch(cpu.threads)

    results: list[Result] = []
    rows: list[Row] = []
    # Redrawn only between workloads: a drawing thread would disturb the timing.
    with progress_bar(auto_refresh=False) as progress:
        task = progress.add_task("", total=len(workloads) + len(contests))
        for done, work in enumerate(workloads):
            progress.update(task, description=work.name, completed=done, refresh=True)
            results.append(measure(work, dtype.value, chosen, seconds))
        for done, contest in enumerate(contests, len(workloads)):
            progress.update(task, description=contest.name, completed=done, refresh=True)
            rows += measure_contest(contest, seconds)

    if as_json:
        found = {
            "results": [dataclasses.asdict(result) for result in results],
            "geometric_means": _geometric_means(results, chosen),
            **({GROUP: [dataclasses.asdict(row) for row in rows]} if rows else {}),
        }
        print(json.dumps(header | found, indent=2))
        return
    console = Console(markup=False, highlight=False, emoji=False)
    title = "{cpu}, {isa}, {threads} threads" + (", {dtype}" if results else "")
    console.print(title.format_map(header), soft_wrap=True)
    if results:
        _print_table(console, results, chosen)
    if rows:
        print_rows(console, rows)
