"""Patching all of GPT-2's heads, beside plain PyTorch hooks on Transformers."""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import regard
import regard.transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
from plain_hooks import attribute_by_hooks, patch_by_hooks

NAME = "openai-community/gpt2"
FRAME = "When {} and {} went to the store, {} gave a drink to"
NAMES = [("Mary", "John"), ("Tom", "James"), ("Dan", "Sid"), ("Martin", "Amy")]
CLEAN, CORRUPTED = (
    [FRAME.format(*pair, roles[subject]) for pair in NAMES for roles in (pair, pair[::-1])]
    for subject in (1, 0)
)

tokenizer = AutoTokenizer.from_pretrained(NAME)
stock, backed = (
    AutoModelForCausalLM.from_pretrained(NAME, attn_implementation=x) for x in ("sdpa", "regard")
)
native = regard.Model.load(NAME)
clean, corrupted = (torch.tensor(tokenizer(texts)["input_ids"]) for texts in (CLEAN, CORRUPTED))
right, wrong = np.array(
    [
        [tokenizer.encode(f" {x}")[0] for x in roles]
        for pair in NAMES
        for roles in (pair, pair[::-1])
    ]
).T


def metric(logits):
    return (logits[range(len(right)), right] - logits[range(len(right)), wrong]).mean()


results = {}
for name, patch in {
    "hooks": lambda: patch_by_hooks(stock, clean, corrupted, metric),
    "native": lambda: regard.patch_heads(native, CLEAN, CORRUPTED, metric),
    "back end": lambda: regard.patch_heads(backed, CLEAN, CORRUPTED, metric, tokenizer=tokenizer),
}.items():
    start = time.perf_counter()
    results[name] = np.array(patch()), time.perf_counter() - start
    (scores, seconds), (expected, usual) = results[name], results["hooks"]
    print(
        f"{name} | {seconds:.1f} s, {usual / seconds:.2f}× | "
        f"differs by {abs(scores - expected).max():.1e}",
        flush=True,
    )

expected = attribute_by_hooks(stock, clean[:1], right[0])
for model, keywords in ((native, {}), (backed, {"tokenizer": tokenizer})):
    shares = regard.attribute(model, CLEAN[0], right[0], **keywords).heads
    print(f"Attribution differs by {abs(shares - expected).max():.1e}")
