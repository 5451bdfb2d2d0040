"""Workloads beyond attention: linear layers, and whole models beside Transformers."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import regard
from regard import _arrays, _core
from regard._kinds import DTYPE_NUMBERS
from regard._model.demo import demo_text

SAVED_CONTEXT = "saved context"
_GPT2 = "openai-community/gpt2"
_LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"

Call = Callable[[], Any]


@dataclass(frozen=True)
class Task:
    name: str
    group: str
    kind: str
    sizes: tuple[int, ...]
    """linear: rows, inputs, outputs. embed: texts. prompt and generate: tokens.
    train: batch, length, width, layers, heads, vocabulary."""
    model: str | None = None


TASKS = (
    Task("linear-narrow", "linear", "linear", (4096, 384, 384)),
    Task("linear-gpt2", "linear", "linear", (1024, 768, 3072)),
    Task("linear-large", "linear", "linear", (1024, 4096, 4096)),
    Task("embed-minilm", "models", "embed", (256,), "sentence-transformers/all-MiniLM-L6-v2"),
    Task("embed-e5", "models", "embed", (128,), "intfloat/e5-small-v2"),
    Task("prompt-gpt2", "models", "prompt", (1000,), _GPT2),
    Task("prompt-llama", "models", "prompt", (1000,), _LLAMA),
    Task("generate-gpt2", "models", "generate", (48,), _GPT2),
    Task("generate-llama", "models", "generate", (48,), _LLAMA),
    Task("step-small", "models", "train", (8, 256, 128, 4, 4, 1024)),
    Task("step-medium", "models", "train", (4, 512, 384, 6, 6, 4096)),
)


@dataclass(frozen=True)
class Prepared:
    call: Call
    """Gives something to compare with the peer's."""
    inputs: tuple[Any, ...]
    """What the peer needs to do the same."""
    flop: float = 0
    """Of the matrix products, where those are the limit."""
    passes: int = 0
    weight_bytes: int = 0
    """Where memory is the limit: what each of `passes` reads."""
    variants: dict[str, Call] = field(default_factory=dict)


def _flop(config: dict[str, Any], lengths: list[int]) -> float:
    """Of the blocks' linear layers and attention."""
    width = config.get("hidden_size") or config["n_embd"]
    heads = config.get("num_attention_heads") or config["n_head"]
    layers = config.get("num_hidden_layers") or config["n_layer"]
    matrices = 3 if config["model_type"] == "llama" else 2
    columns = 2 * width + 2 * config.get("num_key_value_heads", heads) * width // heads
    columns += matrices * config.get("intermediate_size", 4 * width)
    pairs = sum(n * n if config["model_type"] == "bert" else n * (n + 1) / 2 for n in lengths)
    return float(layers * width * (2 * columns * sum(lengths) + 4 * pairs))


def _config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    return config


def _linear(task: Task, dtype: str, _folder: Path) -> Prepared:
    rows, inputs, outputs = task.sizes
    layer = _core.make_layer("Linear", {"inputs": inputs, "outputs": outputs}, DTYPE_NUMBERS[dtype])
    x = np.random.default_rng(0).standard_normal((rows, inputs), np.float32)
    weight = np.empty((outputs, inputs), np.float32)
    layer.parameters()[0].read(_arrays.describe("bench", "weight", weight))

    def call() -> Any:
        y = np.empty((rows, outputs), np.float32)
        layer.forward(_arrays.views(x=x, y=y), None)
        return y

    return Prepared(call, (x, weight), 2 * rows * inputs * outputs)


def _embed(task: Task, dtype: str, _folder: Path) -> Prepared:
    """Runs of one to eight sentences, the short ones more often."""
    model = regard.Model.load(str(task.model), dtype=dtype)
    sentences = re.split(r"(?<=\.)\s+", demo_text().strip())
    counts = np.random.default_rng(0).geometric(0.4, task.sizes[0]).clip(max=8)
    endless = itertools.cycle(sentences)
    texts = [" ".join(itertools.islice(endless, count)) for count in counts]
    lengths = [len(ids) for ids in model._embedder.encode(texts, None)[0]]
    return Prepared(
        lambda: model.embed(texts), (texts,), _flop(_config(model._folder.path), lengths)
    )


def _prompt(task: Task, dtype: str, folder: Path) -> Prepared:
    model = regard.Model.load(str(task.model), dtype=dtype)
    text = model.decode(model.encode(demo_text())[: task.sizes[0]])
    model.generate(text, 0, chat=False, save_context=folder / "context")
    return Prepared(
        lambda: model.generate(text, 1, chat=False),
        (text, 1),
        _flop(_config(model._folder.path), list(task.sizes)),
        variants={
            SAVED_CONTEXT: lambda: model.generate("", 1, chat=False, context=folder / "context")
        },
    )


def _generate(task: Task, dtype: str, _folder: Path) -> Prepared:
    model = regard.Model.load(str(task.model), dtype=dtype)
    text, tokens = "The ferry to the island", task.sizes[0]

    def call() -> str:
        generation = model._generation(text, max_tokens=tokens, chat=False, drafts=False)
        made = "".join(generation.pieces())
        if generation.generated < tokens:
            raise ValueError(f"{task.name} stopped after {generation.generated} tokens")
        return made

    return Prepared(call, (text, tokens), passes=tokens, weight_bytes=model.info.weight_bytes)


def _train(task: Task, _dtype: str, folder: Path) -> Prepared:
    batch, length, width, layers, heads, vocabulary = task.sizes
    trainer = _core.Trainer(vocabulary, width, layers, heads, length, 0, {})
    trainer.save_model(bytes(folder))
    ids = np.random.default_rng(0).integers(vocabulary, size=(batch, length + 1))
    forward = _flop(_config(folder), [length] * batch) + 2 * batch * length * width * vocabulary
    return Prepared(
        lambda: trainer.step(_arrays.views(batch=ids), 1e-4), (folder, ids), 3 * forward
    )


_KINDS = {
    "linear": _linear,
    "embed": _embed,
    "prompt": _prompt,
    "generate": _generate,
    "train": _train,
}


def check_type(task: Task, dtype: str) -> None:
    if dtype == "float64":
        raise ValueError(f"--dtype is float64, but {task.name} has no such weights")
    if dtype != "float32" and task.kind == "train":
        raise ValueError(f"--dtype is {dtype}, but {task.name} trains only in float32")


def prepare(task: Task, dtype: str, stack: contextlib.ExitStack) -> Prepared:
    return _KINDS[task.kind](task, dtype, Path(stack.enter_context(tempfile.TemporaryDirectory())))
