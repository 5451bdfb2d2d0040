import json
import re
import sys

import numpy as np
import pytest
import torch
from rich.console import Console

import regard
from helpers import command, python
from regard._bench.measure import measure
from regard._bench.quantised import generating
from regard._bench.tasks import Task
from regard._bench.workloads import WORKLOADS, Workload
from regard._torch.peers import attention as peers
from regard.cli._bench_quantised import contests_named, measure_contest, print_rows


def test_info():
    cpu = regard.cpu_info()
    assert f"Path     {cpu.isa} " in command("info")
    described = json.loads(command("info", "--json", REGARD_NUM_THREADS="3"))
    assert (described["name"], described["threads"]) == (cpu.name, 3)


def test_demo_runs_on_the_widest_path_and_ends_with_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = command("demo")
    assert re.search(rf"Path +{regard.cpu_info().available[0]} ", text)
    assert len(re.findall(r"Writing +\d+ tokens a second", text)) == 2
    assert re.search(r"In int8 +1\d\d MB", text)
    assert "4.11   previous token" in text
    assert "gpt2" in (tmp_path / "regard-report.html").read_text("utf-8")


@pytest.mark.slow
def test_demo_trains_a_model_without_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = python("-m", "regard", "demo", HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert "cannot be reached" in result.stderr
    assert "A tiny model" in (tmp_path / "regard-report.html").read_text("utf-8")


@pytest.mark.slow
def test_bench_compares_a_custom_shape_with_every_peer():
    report = json.loads(
        command(
            "bench", "--shape", "1,4,2,130,150,32", "--window", "20", "--seconds", "0", "--json"
        )
    )
    (row,) = report["results"]
    assert row["speed"] == pytest.approx(4 * 4 * 130 * 20 * 32 / row["seconds"] / 1e9)
    assert row["share_of_limit"] == pytest.approx(row["speed"] / row["limit"])
    assert set(row["peers"]) == {"pytorch", "flex", "onnxruntime", "openvino"}
    for peer in row["peers"].values():
        assert peer["error"] is None
        assert peer["ratio"] == pytest.approx(peer["seconds"] / row["seconds"])


def test_bench_sets_the_integer_product_beside_its_peak():
    rows = json.loads(command("bench", "product", "--seconds", "0", "--json"))["quantised"]
    assert [row["unit"] for row in rows] == ["GOP/s"] * 4
    assert min(min(row["own"], row["peers"]["peak"]) for row in rows) > 0


def test_bench_generates_without_llama_cpp_and_says_why(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(generating, "LENGTHS", (40,))
    monkeypatch.setattr(generating, "real_texts", lambda _: np.arange(1000, 1040)[None])
    console = Console(record=True)
    print_rows(console, list(measure_contest(*contests_named("smollm2-q8_0"), 0)))
    text = console.export_text()
    assert re.search(r"int8 +generation after 40 .* tokens/s .* of bandwidth", text)
    assert re.search(r"int8 +peak memory +[\d.]+ MB", text)
    assert "llama.cpp cannot run: ModuleNotFoundError" in text


@pytest.mark.slow
def test_bench_embeds_beside_onnx_runtime(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    result = python("-m", "regard", "bench", "minilm-int8", "--seconds", "0", "--json")
    cosines = json.loads(result.stdout)["quantised"][-1]
    assert cosines["own"] > 0.998
    assert min(cosines["peers"].values()) > 0.9


def test_bench_prints_a_table_without_peers():
    text = command(
        "bench", "short", "decode-small", "--peers", "none", "--dtype", "bfloat16", "--seconds", "0"
    )
    assert re.search(r"short .* GFLOP/s +\d+%", text)
    assert re.search(r"decode-small .* GB/s +\d+%", text)


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["info"], {"REGARD_ISA": "fast"}, 'REGARD_ISA is "fast", expected'),
        (["bench", "[red]"], {}, "the workload is '[red]', expected one of short, vit"),
        (["bench", "--shape", "1,2,3"], {}, "expected six positive integers"),
        (
            ["bench", "--shape", "1,3,2,4,4,4", "--peers", "none"],
            {},
            "k has 2 heads, expected a divisor",
        ),
        (["bench", "--peers", "numpy"], {}, "--peers is 'numpy', expected"),
        (["bench", "--causal"], {}, "need --shape"),
    ],
)
def test_errors_are_one_line(arguments, environment, message):
    result = python("-m", "regard", *arguments, **environment)
    assert result.returncode == 1
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("changes", [{"backward": True, "dropout": 0.1}, {"group": "additive"}])
@pytest.mark.parametrize("chosen", [[], ["pytorch"]])
def test_training_and_additive_workloads(changes, chosen):
    result = measure(Workload("tiny", 2, 1, 1, 16, 16, 8, **changes), "float32", chosen, 0)
    assert result.speed * result.seconds == pytest.approx(result.workload.flop / 1e9)
    assert list(result.peers) == chosen + ["no dropout"] * ("dropout" in changes)
    assert all(peer.error is None for peer in result.peers.values())


def test_work_counts_visible_pairs():
    flop = {work.name: work.flop for work in WORKLOADS}
    assert flop["gpt2"] == 4 * 4 * 12 * (1024 * 1025 // 2) * 64
    assert flop["train-gpt2"] == 3.5 * flop["gpt2"]
    assert flop["padded"] == 4 * 12 * 512 * sum(range(64, 513, 64)) * 64
    assert flop["speculate"] == 4 * 32 * sum(range(8188, 8193)) * 128


def test_a_peer_that_fails_or_disagrees_is_listed_and_not_timed(monkeypatch):
    monkeypatch.setitem(peers.PEERS, "wrong", lambda work, q, k, v: lambda: torch.zeros_like(q))
    monkeypatch.setitem(peers.PEERS, "broken", lambda work, q, k, v: 1 / 0)
    result = measure(
        Workload("tiny", 2, 1, 1, 16, 16, 8, padded=True),
        "float32",
        ["pytorch", "wrong", "broken"],
        0,
    )
    assert result.peers["pytorch"].ratio > 0
    assert result.peers["wrong"].error.startswith("outputs differ")
    assert result.peers["broken"].error.startswith("cannot run: ZeroDivisionError")
    assert result.peers["wrong"].ratio is None


@pytest.mark.parametrize(
    "task",
    [
        Task("tiny", "linear", "linear", (9, 20, 30)),
        Task("tiny", "models", "train", (2, 16, 16, 1, 2, 50)),
        Task("tiny", "models", "embed", (3,), "sentence-transformers/all-MiniLM-L6-v2"),
        Task("tiny", "models", "prompt", (8,), "openai-community/gpt2"),
    ],
    ids=lambda task: task.kind,
)
@pytest.mark.slow
def test_tasks_agree_with_their_peer(task):
    result = measure(task, "float32", ["pytorch"], 0)
    assert [peer.error for peer in result.peers.values()] == [None] * (1 + (task.kind == "prompt"))
