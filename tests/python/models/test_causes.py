"""Patching, ablation and attribution, against plain PyTorch hooks on eager attention."""

import copy

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import regard
import regard.transformers
from plain_hooks import attribute_by_hooks, head_outputs, logits_by_hooks, patch_by_hooks
from tiny_models import save_tiny

CLEAN = ["the tide came in and then", "a b c"]
CORRUPTED = ["the tide came in then and", "c b a"]


def metric(logits):
    return (logits[:, 5] - logits[:, 9]).mean()


@pytest.fixture(scope="module", params=["gpt2", "llama", "gemma3"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    stock = save_tiny(folder, request.param)
    return folder, stock, regard.Model.load(folder)


@pytest.fixture(params=["native", "back end"])
def models(request, saved):
    """Ours, its keywords, the stock one, and a function from texts to ids."""
    folder, stock, native = saved

    def encode(texts):
        return [native.encode(text) for text in texts]

    if request.param == "native":
        return native, {}, stock, encode
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=native._tokens.plain)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="regard")
    return model, {"tokenizer": tokenizer}, stock, encode


@pytest.mark.parametrize("positions", [None, [-1], [[1, -2], [0]]])
def test_patching(models, positions):
    model, keywords, stock, encode = models
    scores = regard.patch_heads(model, CLEAN, CORRUPTED, metric, positions=positions, **keywords)
    each = positions if positions and isinstance(positions[0], list) else [positions] * 2
    expected = [
        patch_by_hooks(stock, torch.tensor([x]), torch.tensor([y]), metric, own)
        for x, y, own in zip(encode(CLEAN), encode(CORRUPTED), each, strict=True)
    ]
    assert np.ptp(scores) > 0.01
    np.testing.assert_allclose(scores, np.mean(expected, 0), atol=1e-4)


@pytest.mark.parametrize("mean_of", [None, CORRUPTED])
def test_ablation(models, mean_of):
    model, keywords, stock, encode = models
    heads = [(0, 1), (0, 2), (1, 3)]
    outputs = [head_outputs(stock, torch.tensor([ids])) for ids in encode(CORRUPTED)]

    def edit(layer, out):
        for head in (head for number, head in heads if number == layer):
            mean = torch.cat([each[layer][0, :, head] for each in outputs]).mean(0)
            out[:, :, head] = mean if mean_of else 0

    logits = torch.cat([logits_by_hooks(stock, torch.tensor([ids]), edit) for ids in encode(CLEAN)])
    score = regard.ablate_heads(model, CLEAN, heads, metric, mean_of=mean_of, **keywords)
    assert score == pytest.approx(metric(logits).item(), abs=1e-4)


def test_attribution(models):
    model, keywords, stock, encode = models
    ids = torch.tensor(encode(CLEAN[:1]))
    logits = logits_by_hooks(stock, ids)[0]
    first, second = (attribute_by_hooks(stock, ids, token) for token in (5, 9))
    for token, heads, whole in (
        (5, first, logits[5]),
        ((5, 9), first - second, logits[5] - logits[9]),
    ):
        found = regard.attribute(model, CLEAN[0], token, **keywords)
        np.testing.assert_allclose(found.heads, heads, atol=1e-4)
        assert found.heads.sum() + found.rest == pytest.approx(whole.item(), abs=1e-4)


def test_activations(models):
    model, keywords, stock, encode = models
    ids = torch.tensor(encode(CLEAN[:1]))
    found = regard.activations(model, CLEAN[0], 1, rows=[-1, 2], **keywords)
    weights = stock(ids, output_attentions=True).attentions[1][0, :, [-1, 2]].detach()
    np.testing.assert_allclose(found.weights, weights, atol=1e-5)
    np.testing.assert_allclose(found.out, head_outputs(stock, ids)[1][0].transpose(0, 1), atol=1e-4)
    values = found.v.repeat(len(found.q) // len(found.v), 0)
    np.testing.assert_allclose(found.weights @ values, found.out[:, [-1, 2]], atol=1e-4)
    assert found.k.shape == found.v.shape


def test_a_patched_run_starts_at_its_layer(saved, calls):
    folder, _, native = saved
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="regard")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=native._tokens.plain)
    layers, heads = regard.patch_heads(model, CLEAN, CORRUPTED, metric, tokenizer=tokenizer).shape
    assert calls() == {"regard": 2 * layers + (heads + 1) * layers * (layers + 1) // 2}


def test_wrong_calls_are_named(models):
    model, keywords, _, _ = models
    for error, words, call in (
        (
            ValueError,
            r"like corrupted\[0\]",
            lambda: regard.patch_heads(model, ["a b"], ["a"], metric, **keywords),
        ),
        (
            TypeError,
            "expected one number",
            lambda: regard.patch_heads(model, ["a"], ["b"], abs, **keywords),
        ),
        (
            ValueError,
            "a position is 7",
            lambda: regard.patch_heads(model, ["a"], ["b"], metric, positions=[7], **keywords),
        ),
        (
            ValueError,
            "no head 0.9",
            lambda: regard.ablate_heads(model, ["a"], [(0, 9)], metric, **keywords),
        ),
        (
            ValueError,
            "tokens, expected 1",
            lambda: regard.attribute(model, "a", "zqzq", **keywords),
        ),
        (ValueError, "the token is 9999", lambda: regard.attribute(model, "a", 9999, **keywords)),
        (ValueError, "has 0 tokens", lambda: regard.attribute(model, "", 1, **keywords)),
        (ValueError, "layer is 9", lambda: regard.activations(model, "a", 9, **keywords)),
    ):
        with pytest.raises(error, match=words):
            call()


def test_an_adapter_on_the_heads_projection_counts_for_the_heads(saved_llama, model):
    class Adapted(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.extra = base, copy.deepcopy(base)

        def forward(self, x):
            return (self.base(x) + self.extra(x)) / 2

    llama = AutoModelForCausalLM.from_pretrained(saved_llama, attn_implementation="regard")
    for layer in llama.model.layers:
        layer.self_attn.o_proj = Adapted(layer.self_attn.o_proj)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model._tokens.plain)
    found = regard.attribute(llama, CLEAN[0], 5, tokenizer=tokenizer)
    np.testing.assert_allclose(found.heads, regard.attribute(model, CLEAN[0], 5).heads, atol=1e-4)


def test_a_model_with_norms_after_its_sums_has_no_direct_shares(model):
    config = transformers.BertConfig(
        vocab_size=400, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, is_decoder=True
    )
    decoder = AutoModelForCausalLM.from_config(config, attn_implementation="regard")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model._tokens.plain)
    with pytest.raises(ValueError, match="not linear"):
        regard.attribute(decoder, "a b", 1, tokenizer=tokenizer)


@pytest.mark.parametrize(("head", "follows_the_meaning"), [((3, 10), False), ((6, 10), True)])
def test_which_head_of_bert_passes_the_control_in_the_docs(head, follows_the_meaning):
    bert = regard.Model.load("google-bert/bert-base-uncased")
    animal, street, it = (2, 8, 10)

    def weights(ending):
        text = f"The animal didn't cross the street because it was too {ending}."
        assert bert.decode(np.take(bert.encode(text), [animal, street, it])) == "animal street it"
        return regard.activations(bert, text, head[0], rows=[it]).weights[head[1], 0]

    tired, wide = weights("tired"), weights("wide")
    assert tired[animal] > 3 * tired[street]
    leader, other = (street, animal) if follows_the_meaning else (animal, street)
    assert wide[leader] > 10 * wide[other]
