"""Pretrained models on the "regard" back end, against stock Transformers."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import regard.transformers
from helpers import normal
from regard._model.demo import demo_text

TEXTS = ["The tide came in.", demo_text()[:700], "A float, a wire, a wheel and a needle on a dial."]


def both(auto, name):
    return [
        auto.from_pretrained(name, dtype=torch.float32, attn_implementation=each)
        for each in (None, "regard")
    ]


@pytest.fixture(scope="module")
def gpt2():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer, *both(AutoModelForCausalLM, "openai-community/gpt2")


def assert_close_to_stock(ours, stock, real=..., **inputs):
    actual, expected = (model(**inputs)[0][real] for model in (ours, stock))
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


def assert_equal_to_rounding(ours, stock, **inputs):
    """We are as close to the model in float64 as stock float32 is."""
    exact = copy.deepcopy(stock).double()(**inputs)[0]
    real = inputs["attention_mask"].bool()
    our_error, stock_error = ((model(**inputs)[0] - exact)[real] for model in (ours, stock))
    assert our_error.norm() <= 2 * stock_error.norm()  # The largest ones differ fivefold by chance.
    assert our_error.abs().max() <= 1e-5 * exact.abs().max()


@torch.no_grad()
@pytest.mark.slow
def test_gpt2_logits_on_1024_tokens(gpt2, calls):
    tokenizer, stock, ours = gpt2
    inputs = tokenizer(demo_text(), truncation=True, return_tensors="pt")
    assert inputs.input_ids.shape == (1, 1024)
    assert_equal_to_rounding(ours, stock, **inputs)
    assert calls() == {"regard": 12}


@torch.no_grad()
def test_gpt2_logits_on_a_padded_batch(gpt2):
    tokenizer, stock, ours = gpt2
    inputs = tokenizer(TEXTS[::2], padding=True, return_tensors="pt")
    assert_close_to_stock(ours, stock, inputs.attention_mask.bool(), **inputs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS[::2]], ids=["alone", "padded"])
def test_gpt2_generates_the_same_tokens(gpt2, calls, cache, texts):
    tokenizer, stock, ours = gpt2
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    options = {
        "max_new_tokens": 8,
        "cache_implementation": cache,
        "pad_token_id": tokenizer.eos_token_id,
    }
    assert torch.equal(ours.generate(**inputs, **options), stock.generate(**inputs, **options))
    assert calls() == {"regard": 12 * 8}


@torch.no_grad()
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("google-bert/bert-base-uncased", marks=pytest.mark.slow),
    ],
)
def test_encoders_on_a_padded_batch(calls, name):
    stock, ours = both(AutoModel, name)
    inputs = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()
    assert_equal_to_rounding(ours, stock, **inputs)
    assert calls() == {"regard": ours.config.num_hidden_layers}


@torch.no_grad()
@pytest.mark.slow
def test_t5_on_a_padded_batch(calls):
    stock, ours = both(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")
    texts = [f"translate English to German: {text}" for text in TEXTS[::2]]
    inputs = AutoTokenizer.from_pretrained("google-t5/t5-small")(
        texts, padding=True, return_tensors="pt"
    )
    tokens = stock.generate(**inputs, max_new_tokens=8)
    assert torch.equal(ours.generate(**inputs, max_new_tokens=8), tokens)
    assert_close_to_stock(ours, stock, **inputs, decoder_input_ids=tokens)
    assert set(calls()) == {"regard"}


@torch.no_grad()
@pytest.mark.slow
def test_vit(calls):
    stock, ours = both(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    assert_close_to_stock(ours, stock, pixel_values=normal(2, 3, 224, 224))
    assert calls() == {"regard": 12}


@torch.no_grad()
@pytest.mark.slow
def test_whisper_on_a_padded_batch(calls):
    stock, ours = both(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    sounds = [torch.arange(length).pow(1.3).div(40).sin().numpy() for length in (16000, 40000)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    inputs = extractor(sounds, sampling_rate=16000, return_attention_mask=True, return_tensors="pt")
    options = {"max_new_tokens": 6, "language": "en"}
    tokens = stock.generate(**inputs, **options)
    assert torch.equal(ours.generate(**inputs, **options), tokens)
    assert_close_to_stock(ours, stock, **inputs, decoder_input_ids=tokens)
    assert set(calls()) == {"regard"}


@torch.no_grad()
@pytest.mark.slow
def test_smollm_on_a_padded_batch_with_the_cache(calls):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stock, ours = both(AutoModelForCausalLM, name)
    inputs = AutoTokenizer.from_pretrained(name, padding_side="left")(
        TEXTS[::2], padding=True, return_tensors="pt"
    )
    assert_close_to_stock(ours, stock, inputs.attention_mask.bool(), **inputs)
    tokens = ours.generate(**inputs, max_new_tokens=8, cache=regard.transformers.Cache())
    assert torch.equal(tokens, stock.generate(**inputs, max_new_tokens=8))
    assert set(calls()) == {"regard"}


@pytest.mark.slow
def test_fine_tuning_follows_the_stock_loss_curve(calls):
    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(demo_text(), return_tensors="pt").input_ids[0]

    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        for step in range(5):  # Dropout is off, as the model is in evaluation mode.
            batch = tokens[step * 40 : step * 40 + 80][None]
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    stock, ours = both(AutoModelForCausalLM, name)
    assert list(losses(ours)) == pytest.approx(list(losses(stock)), abs=1e-3)
    assert calls() == {"regard": 5 * 6}
