"""Reranking, a long encoder and translation, beside the usual libraries: tasks.py [NAME ...]"""

import ast
import sys
import sysconfig
from pathlib import Path

import numpy as np

import regard
from regard._bench.memory import forget_peak, megabytes
from regard._bench.timing import race

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODERNBERT = "answerdotai/ModernBERT-base"


def questions_and_passages(count=100):
    """The first and the further paragraphs of docstrings in Python's own library."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            text = ast.get_docstring(node) if isinstance(node, ast.FunctionDef) else None
            first, _, rest = (" ".join(x.split()) for x in (text or "").partition("\n\n"))
            if 20 < len(first) < 100 and 200 < len(rest) < 600:
                found[first] = rest
    return list(zip(*list(found.items())[:: len(found) // count][:count], strict=True))


def show(title, contestants, seconds=5):
    timings = race(contestants, seconds)
    stock = timings["stock"].seconds
    times = (f"{name} {x.seconds:.3f} s, {stock / x.seconds:.2f}×" for name, x in timings.items())
    print(title, *times, sep=" | ", flush=True)


def rerank():
    from sentence_transformers import CrossEncoder

    questions, passages = questions_and_passages()
    stock = CrossEncoder(RERANKER, device="cpu")
    exact, rough = (regard.Model.load(RERANKER, quantize=x) for x in (None, "int8"))
    contestants = {
        "stock": lambda: stock.predict([(questions[0], x) for x in passages]),
        "float32": lambda: exact.rerank(questions[0], passages),
        "int8": lambda: rough.rerank(questions[0], passages),
    }
    show("100 passages", contestants)
    tops = ([model.rerank(x, passages).argmax() for model in (exact, rough)] for x in questions)
    print(f"int8 keeps the top passage for {sum(a == b for a, b in tops)} of 100 questions")


def embed_ids(model, length):
    out = np.empty((1, model.info.width), np.float32)
    ids, offsets = np.arange(length) + 1000, np.array([0, length])
    model._model.embed(regard._arrays.views(ids=ids, offsets=offsets, out=out))


def memory():
    model = regard.Model.load(MODERNBERT)
    before = megabytes("VmRSS")
    for length in (2048, 4096, 8192):
        forget_peak()
        embed_ids(model, length)
        print(f"ModernBERT, {length} tokens: {megabytes() - before:.0f} MB beyond its weights")


def long():
    import torch
    from transformers import AutoModel

    stock, ours = AutoModel.from_pretrained(MODERNBERT), regard.Model.load(MODERNBERT)
    ids = torch.arange(8192)[None] + 1000
    with torch.inference_mode():
        show(
            "ModernBERT, 8192",
            {"stock": lambda: stock(ids), "float32": lambda: embed_ids(ours, 8192)},
        )


def translate(name):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    text = "translate English to German: The tide comes in twice a day, because the moon pulls on "
    text += "the sea. Boats that lie on the sand in the morning float again in the afternoon."
    stock, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    exact, rough = (regard.Model.load(name, quantize=x) for x in (None, "int8"))

    def generate():
        made = stock.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=32)
        return tokenizer.decode(made[0], skip_special_tokens=True)

    assert generate() == exact.generate(text, 32)
    show(
        name,
        {
            "stock": generate,
            "float32": lambda: exact.generate(text, 32),
            "int8": lambda: rough.generate(text, 32),
        },
    )


def t5():
    translate("google-t5/t5-small")
    translate("google/flan-t5-small")


for task in sys.argv[1:] or ["memory", "rerank", "long", "t5"]:
    globals()[task]()
