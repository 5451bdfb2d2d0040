"""Pretrained models in `regard.Model`, against Transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
import transformers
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
        pytest.param("sentence-transformers/all-mpnet-base-v2", "", marks=pytest.mark.slow),
        pytest.param("intfloat/e5-small-v2", "query: ", marks=pytest.mark.slow),
    ],
)
def test_embeddings_match_sentence_transformers(name, prefix):
    ours = regard.Model.load(name).embed(TEXTS, prefix=prefix)
    stock = SentenceTransformer(name, device="cpu").encode(TEXTS, prompt=prefix)
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), 1, atol=1e-6)
    assert (ours * stock).sum(1).min() > 0.99999


@pytest.mark.parametrize(
    "name", ["google-t5/t5-small", pytest.param("google/flan-t5-small", marks=pytest.mark.slow)]
)
@torch.inference_mode()
def test_t5_translates_as_transformers_does(name):
    ours, tokenizer = regard.Model.load(name), AutoTokenizer.from_pretrained(name)
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    for text in TEXTS:
        assert ours.encode(text) == tokenizer(text).input_ids
    ids = torch.tensor([ours.encode(demo_text())[:200]])
    assert (
        ours.logits(ids, source=ids) - stock(ids, decoder_input_ids=ids).logits
    ).abs().max() < 1e-3
    prompt = "translate English to German: The tide comes in twice a day."
    made = stock.generate(torch.tensor([ours.encode(prompt)]), max_new_tokens=40)[0]
    assert ours.generate(prompt, 40) == tokenizer.decode(made, skip_special_tokens=True)


@pytest.mark.slow
@torch.inference_mode()
def test_a_classifier_matches_transformers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ours, stock = (
        regard.Model.load(name),
        transformers.AutoModelForSequenceClassification.from_pretrained(name),
    )
    batch = AutoTokenizer.from_pretrained(name)(
        TEXTS, padding=True, truncation=True, return_tensors="pt"
    )
    np.testing.assert_allclose(ours.classify(TEXTS), stock(**batch).logits, atol=1e-3)
    assert ours.info.labels == ("NEGATIVE", "POSITIVE")


@pytest.mark.slow
@torch.inference_mode()
def test_modernbert_matches_transformers():
    name = "answerdotai/ModernBERT-base"
    ours, stock = regard.Model.load(name), transformers.AutoModelForMaskedLM.from_pretrained(name)
    for text in TEXTS[:-1]:
        ids = torch.tensor([ours.encode(text)])
        assert ids.tolist() == [AutoTokenizer.from_pretrained(name)(text).input_ids]
        assert (ours.logits(ids) - stock(ids).logits).abs().max() < 1e-3
