"""Weights, statistics and `regard.inspect`."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModel, AutoTokenizer

import regard
import regard.transformers
from helpers import TINY, command, normal, refusal
from regard._model.demo import demo_text
from regard._report.heads import is_causal, text_scores
from regard._report.native import NativeSubject
from tiny_models import save_tiny

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
SENTENCE = "The animal didn't cross the street because it was too tired."


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_weights_and_statistics_of_either_kind(kind):
    q, k = normal(2, 4, 30, 8), normal(2, 2, 50, 8)
    scores = q @ k.repeat_interleave(2, 1).mT / 8**0.5
    exact = scores.masked_fill(~torch.ones(30, 50).bool().tril(20), -torch.inf).softmax(-1)

    def check(actual, expected):
        assert type(actual) is type(kind(q))
        np.testing.assert_allclose(np.asarray(actual), expected.numpy(), atol=1e-5)

    inputs = kind(q), kind(k)
    check(regard.attention_weights(*inputs, causal=True, resolution=99), exact)
    check(regard.attention_weights(*inputs, causal=True, rows=[7, 2]), exact[:, :, [7, 2]])
    check(regard.attention_weights(*inputs, causal=True, rows=[]), exact[:, :, :0])
    pooled = 10 * torch.nn.functional.avg_pool2d(exact, (3, 10))
    check(regard.attention_weights(*inputs, causal=True, resolution=(10, 5)), pooled)
    stats = regard.attention_stats(*inputs, causal=True, top_k=2, targets=[0, 49])
    check(stats.entropy, torch.special.entr(exact).sum(-1))
    check(stats.received, exact.sum(-2))
    check(stats.top_keys, exact.topk(2).indices)
    check(stats.target_weights, exact[..., [0, 49]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: regard.attention_weights(x, x, dropout=0.1), "unexpected keyword.*dropout"),
        (lambda x: regard.attention_weights(x, x, rows=[5]), "rows is 5, expected 0 to 4"),
        (lambda x: regard.attention_weights(x, x, rows=[0.5]), "rows has type"),
        (lambda x: regard.attention_weights(x, x, resolution=0), "resolution is 0"),
        (lambda x: regard.attention_stats(x, x[:, :2]), "k has head size 2"),
        (lambda x: regard.attention_stats(x, x, targets=[[0], [1]]), "targets has shape"),
    ],
)
def test_bad_calls_name_their_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.ones((5, 3), "f"))


@pytest.mark.parametrize("name", [GPT2, BERT])
@torch.no_grad()
def test_weights_match_eager_transformers(name):
    model = regard.Model.load(name)
    ids = model.encode(demo_text()[:400])
    stock = AutoModel.from_pretrained(name, attn_implementation="eager")
    layers = list(stock(torch.tensor([ids]), output_attentions=True).attentions)

    def compare(heads):
        _, q, k, _, _, options = heads
        (eager,) = layers.pop(0)
        np.testing.assert_allclose(regard.attention_weights(q, k, **options), eager, atol=1e-4)
        entropy = regard.attention_stats(q, k, **options).entropy
        np.testing.assert_allclose(entropy, torch.special.entr(eager).sum(-1), atol=5e-4)

    NativeSubject(model).observe(ids, compare)
    assert not layers


def test_the_command_finds_the_known_heads_of_gpt2(tmp_path):
    table = command("inspect", GPT2, "--text", demo_text()[:300], "--json", tmp_path / "out.json")
    heads = {
        (h["layer"], h["head"]): h for h in json.loads((tmp_path / "out.json").read_text())["heads"]
    }
    assert max(heads, key=lambda at: heads[at]["previous_token"]) == (4, 11)
    assert {heads[at]["role"] for at in [(5, 1), (5, 5), (6, 9), (7, 10)]} == {"induction"}
    assert {heads[at]["role"] for at in [(0, 5), (3, 0)]} == {"duplicate token"}
    assert "4.11   previous token" in table


def test_a_pair_ranks_the_heads_that_link_two_words():
    report = regard.inspect(regard.Model.load(BERT), SENTENCE, pair=("IT", "animal"))
    stock = AutoModel.from_pretrained(BERT, attn_implementation="eager")
    eager = stock(
        **AutoTokenizer.from_pretrained(BERT)(SENTENCE, return_tensors="pt"), output_attentions=True
    )
    source, target = report.tokens.index(" it"), report.tokens.index(" animal")
    expected = torch.cat(eager.attentions)[:, :, source, target].flatten().tolist()
    assert [head.pair for head in report.heads] == pytest.approx(expected, abs=1e-4)
    assert "".join(report.tokens) == f"[CLS]{SENTENCE}[SEP]"


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_both_kinds_of_model_agree_and_ablation_removes_a_head(family, tmp_path):
    stock = save_tiny(tmp_path, family).requires_grad_(False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json")
    )
    adapted = type(stock).from_pretrained(tmp_path, attn_implementation="regard").train()
    native = regard.inspect(regard.Model.load(tmp_path), SENTENCE, ablate=True)
    other = regard.inspect(adapted, SENTENCE, tokenizer=tokenizer, ablate=True)
    assert adapted.training
    for ours, theirs in zip(native.heads, other.heads, strict=True):
        assert vars(ours) == pytest.approx(vars(theirs), abs=1e-4)
    if family == "llama":
        ids = tokenizer(SENTENCE, return_tensors="pt").input_ids
        whole = stock(ids, labels=ids).loss
        stock.model.layers[1].self_attn.o_proj.weight[:, 32:48] = 0
        assert native.heads[6].ablation == pytest.approx(
            float(stock(ids, labels=ids).loss - whole), abs=1e-4
        )
    with pytest.raises(ValueError, match='attn_implementation="regard"'):
        regard.inspect(stock, SENTENCE, tokenizer=tokenizer)


@pytest.mark.parametrize("name", ["ViTModel", "T5Model"])
def test_any_model_on_the_back_end_can_be_inspected(name):
    kind = getattr(transformers, name)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = kind._from_config(kind.config_class(**sizes), attn_implementation="regard")
    inputs = {"pixel_values": normal(1, 3, 224, 224)}
    if name == "T5Model":
        inputs = {"input_ids": torch.arange(197)[None]}
    report = regard.inspect(model, inputs, ablate=True)
    assert (len(report.heads), len(report.tokens), report.heads[0].induction) == (4, 197, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --text or --file"),
        (["--text", "a" * 33], "33 tokens, expected at most the model's window of 32"),
        (["--text", "a tide", "--pair", "tide", "sea"], "has 'sea' 0 times"),
        (["--text", "a tide", "--pair", "a", "tide"], "'a' has no 'tide' before it"),
        (["--text", "a tide", "--detail", "1.0"], "no head 1.0"),
        (["--text", "a tide", "--html", "/absent/page.html"], "/absent"),
        (["--text", "a tide", "--json", "--ablate"], "'--ablate', expected the name of a regular"),
        (["--text", "a b c d", "--pair", "d", "a", "--max-tokens", "2"], "within max_tokens"),
    ],
)
def test_the_command_refuses_in_one_line(arguments, message):
    assert message in refusal("inspect", TINY, *arguments)


@pytest.mark.parametrize("form", ["mask", "bias"])
def test_a_dense_mask_gives_the_scores_of_its_pattern(form):
    q, k = torch.randn(2, 3, 20, 8, generator=torch.Generator().manual_seed(0))
    seen = torch.ones(1, 20, 20, dtype=torch.bool).tril()
    dense = {form: seen if form == "mask" else ~seen * torch.finfo(torch.float32).min}
    expected, _ = text_scores(q, k, {"causal": True}, [], 0)
    for name, scores in text_scores(q, k, dense, [], 0)[0].items():
        np.testing.assert_allclose(scores, expected[name], atol=1e-5)
    assert is_causal(dense)
    assert not is_causal({"mask": seen.mT})


@pytest.mark.parametrize("flag", ["--json", "--html"])
def test_a_report_replaces_only_a_report(tmp_path, flag):
    arguments = ["inspect", TINY, "--text", "a tide", flag, tmp_path / "notes.txt"]
    (tmp_path / "notes.txt").write_text('{"model": "mine"}')
    assert "is not an earlier report" in refusal(*arguments)
    assert (tmp_path / "notes.txt").read_text() == '{"model": "mine"}'
    (tmp_path / "notes.txt").write_text("")
    assert command(*arguments) == command(*arguments)


def test_a_hybrid_model_s_layers_keep_their_numbers():
    config = transformers.Lfm2Config(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=8,
        num_attention_heads=2,
        num_key_value_heads=2,
        full_attn_idxs=[3, 7],
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="regard")
    report = regard.inspect(model, {"input_ids": torch.arange(1, 12)[None]}, ablate=True)
    assert [head.layer for head in report.heads] == [3, 3, 7, 7]
    assert all(head.ablation > 0 for head in report.heads)


def test_t5_s_stacks_are_inspected_one_at_a_time():
    name = "google-t5/t5-small"
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="regard")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(SENTENCE, return_tensors="pt").input_ids
    whole = regard.inspect(model, {"input_ids": ids, "decoder_input_ids": ids}, tokenizer=tokenizer)
    assert whole.model == f"{name} (encoder)"
    assert "".join(whole.tokens) == f"{SENTENCE}</s>"
    for length in (11, 12):
        inputs = {"input_ids": ids[:, :11], "encoder_hidden_states": normal(1, length, 512)}
        heads = regard.inspect(model.decoder, inputs).heads
        assert [head.layer for head in heads] == sorted([*range(6)] * 8)


SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


@pytest.mark.parametrize("kind", ["AlbertConfig", "DiffLlamaConfig"])
def test_a_module_that_attends_several_times_is_numbered_by_layer(kind):
    config = getattr(transformers, kind)(**SMALL, num_hidden_layers=3)
    model = transformers.AutoModel.from_config(config, attn_implementation="regard")
    report = regard.inspect(model, {"input_ids": torch.arange(1, 12)[None]})
    assert [head.layer for head in report.heads] == [0, 0, 1, 1, 2, 2]


def test_two_towers_are_not_taken_for_one():
    tower = SMALL | {"num_hidden_layers": 1}
    config = transformers.CLIPConfig(
        text_config=tower | {"bos_token_id": 0, "eos_token_id": 1},
        vision_config=tower | {"image_size": 8, "patch_size": 4},
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="regard")
    ids = {"input_ids": torch.arange(5)[None]}
    with pytest.raises(ValueError, match=r"both vision_model\S* and text_model"):
        regard.inspect(model, ids | {"pixel_values": normal(1, 3, 8, 8)})
    assert len(regard.inspect(model.text_model, ids).heads) == 2
    with pytest.raises(TypeError, match="return_tensors"):
        regard.inspect(model.text_model, {"input_ids": [1, 2]})
