"""What inspection costs: statistics beside a forward pass, and the report of a long text."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import regard
from regard._bench.memory import megabytes
from regard._bench.timing import race
from regard._model.demo import demo_text


def statistics(length: int = 32768) -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, length, 64), np.float32)
    options = {"causal": True, "top_k": 8, "targets": np.arange(length)[:, None] - [1, 2]}
    before = megabytes()
    stats = regard.attention_stats(q, k, **options)
    extra = megabytes() - before - sum(each.nbytes for each in vars(stats).values()) / 1e6
    times = race(
        {
            "forward": lambda: regard.attention(q, k, v, causal=True),
            "stats": lambda: regard.attention_stats(q, k, **options),
        },
        0,
    )
    ratio = times["stats"].seconds / times["forward"].seconds
    print(f"Statistics: {ratio:.2f} forward passes, {extra:.1f} MB beyond their results")


def report(length: int = 8192) -> None:
    model = regard.Model.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    started = time.perf_counter()
    html = regard.inspect(model, demo_text() * 9, max_tokens=length).to_html()
    print(f"Report: {time.perf_counter() - started:.0f} s to make, {len(html) / 1e6:.1f} MB")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "report.html")
        path.write_text(html, "utf-8")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        page.goto(path.as_uri())
        page.screenshot()
        print(f"It opens and is drawn in {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    statistics()
    report()
