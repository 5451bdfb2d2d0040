"""Pretrained models in `regard.Model`, against Transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

import regard
from regard._model.demo import demo_text

TEXTS = ["The tide came in.", "Прилив 潮 🌊 café", " ", demo_text()[:300], demo_text()]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.inference_mode()
def test_logits_and_greedy_tokens_match_transformers(name):
    ours, tokenizer = regard.Model.load(name), AutoTokenizer.from_pretrained(name)
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for text in TEXTS[:-1]:
        assert ours.encode(text) == tokenizer(text).input_ids
    ids = torch.tensor([ours.encode(demo_text())[:200]])
    assert (ours.logits(ids) - stock(ids).logits).abs().max() < 1e-3

    prompt = "What makes the tides?"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    else:
        ids = tokenizer(prompt).input_ids
    made = stock.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0, len(ids) :]
    assert ours.generate(prompt, 24) == tokenizer.decode(made, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", ""),
        pytest.param("intfloat/e5-small-v2", "query: ", marks=pytest.mark.slow),
    ],
)
def test_embeddings_match_sentence_transformers(name, prefix):
    ours = regard.Model.load(name).embed(TEXTS, prefix=prefix)
    stock = SentenceTransformer(name, device="cpu").encode(TEXTS, prompt=prefix)
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-6)
    assert (ours * stock).sum(1).min() > 0.99999
