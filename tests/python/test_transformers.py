"""Pretrained and tiny random models on the "regard" back end, against stock Transformers."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import regard.transformers  # noqa: F401
from regard.cli._demo import demo_text

TEXTS = ["The tide came in.", demo_text()[:700], "A float, a wire, a wheel and a needle on a dial."]


def both(auto, name):
    return auto.from_pretrained(name), auto.from_pretrained(name, attn_implementation="regard")


@pytest.fixture(scope="module")
def gpt2():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer, *both(AutoModelForCausalLM, "openai-community/gpt2")


def assert_equal_to_rounding(ours, stock, **inputs):
    """We are as close to the model in float64 as stock float32 is."""
    exact = copy.deepcopy(stock).double()(**inputs)[0]
    real = inputs["attention_mask"].bool()
    our_error, stock_error = (
        (model(**inputs)[0] - exact)[real].abs().max() for model in (ours, stock)
    )
    assert our_error <= 2 * stock_error
    assert our_error <= 1e-5 * exact.abs().max()


@torch.no_grad()
def test_gpt2_logits_on_1024_tokens(gpt2, calls):
    tokenizer, stock, ours = gpt2
    inputs = tokenizer(demo_text(), truncation=True, return_tensors="pt")
    assert inputs.input_ids.shape == (1, 1024)
    assert_equal_to_rounding(ours, stock, **inputs)
    assert calls() == {"regard": 12}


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
def test_minilm_on_a_padded_batch(calls):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    stock, ours = both(AutoModel, name)
    inputs = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()
    assert_equal_to_rounding(ours, stock, **inputs)
    assert calls() == {"regard": 6}


DECODER = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
}
TINY = {
    "grouped heads": lambda: transformers.LlamaConfig(**DECODER),
    "window": lambda: transformers.MistralConfig(**DECODER, sliding_window=4),
    "softcap": lambda: transformers.Gemma2Config(
        **DECODER, sliding_window=4, attn_logit_softcapping=0.2
    ),
    "sinks": lambda: transformers.GptOssConfig(
        **DECODER, sliding_window=4, num_local_experts=2, num_experts_per_tok=1
    ),
    "position bias": lambda: transformers.T5Config(
        vocab_size=50, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4, dropout_rate=0.0
    ),
}


def tiny(name, implementation):
    torch.manual_seed(0)
    return AutoModel.from_config(TINY[name](), attn_implementation=implementation).eval()


def tiny_inputs(model, padded):
    ids = torch.arange(40).reshape(2, 20)
    inputs = {"input_ids": ids, "attention_mask": (ids < (33 if padded else 40)).long()}
    return inputs | ({"decoder_input_ids": ids[:, :7]} if model.config.is_encoder_decoder else {})


@torch.no_grad()
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", TINY)
def test_model_features_match_eager_attention(name, padded, calls):
    eager, ours = tiny(name, "eager"), tiny(name, "regard")
    inputs = tiny_inputs(eager, padded)
    actual, expected = ours(**inputs)[0], eager(**inputs)[0]
    torch.testing.assert_close(actual[:, :13], expected[:, :13], rtol=1e-4, atol=1e-4)
    assert set(calls()) == {"regard"}


def test_a_model_with_its_own_attention_code_is_refused():
    with pytest.raises(ValueError, match="BloomModel has its own attention code"):
        AutoModel.from_config(
            transformers.BloomConfig(n_layer=1, vocab_size=50), attn_implementation="regard"
        )


@torch.no_grad()
def test_asking_for_weights_says_what_to_use():
    model = tiny("grouped heads", "regard")
    with pytest.raises(ValueError, match='attn_implementation="eager"'):
        model(**tiny_inputs(model, False), output_attentions=True)


@pytest.mark.parametrize("name", TINY)
def test_model_features_train_as_eager_attention_does(name, calls):
    def gradients(model):
        out = model.train()(**tiny_inputs(model, True))[0][:, :13]
        (out * torch.linspace(-1, 1, 32)).sum().backward()
        return {key: value.grad for key, value in model.named_parameters()}

    torch.testing.assert_close(
        gradients(tiny(name, "regard")), gradients(tiny(name, "eager")), rtol=1e-3, atol=1e-3
    )
    assert set(calls()) == {"regard"}


def test_fine_tuning_follows_the_stock_loss_curve(calls):
    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(demo_text(), return_tensors="pt").input_ids[0]

    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        for step in range(20):  # Dropout is off, as the model is in evaluation mode.
            batch = tokens[step * 40 : step * 40 + 80][None]
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    stock, ours = both(AutoModelForCausalLM, name)
    assert list(losses(ours)) == pytest.approx(list(losses(stock)), abs=1e-3)
    assert calls() == {"regard": 20 * 6}
