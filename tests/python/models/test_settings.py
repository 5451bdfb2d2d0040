"""A model's own settings are followed, refused by name, or warned of."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM

import regard
from helpers import change, python, script
from regard._model.demo import demo_text
from regard._model.folder import find_folder
from tiny_models import save_tiny

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
IDS = torch.arange(100)[None] ** 2 % 397
STORY = demo_text()[:200]


@pytest.fixture(scope="module")
def original():
    return find_folder(MINILM).path


@pytest.fixture
def minilm(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "minilm", ignore=lambda *_: ["model.safetensors"])
    (folder / "model.safetensors").symlink_to(original / "model.safetensors")
    return folder


def embed_as_the_library_does(folder, text):
    ours = regard.Model.load(folder).embed(text)
    theirs = SentenceTransformer(str(folder), device="cpu").encode(text)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    return ours


def test_truncate_dim(minilm):
    whole = regard.Model.load(minilm).embed("salt water")
    change(minilm / "config_sentence_transformers.json", truncate_dim=64)
    assert np.array_equal(embed_as_the_library_does(minilm, "salt water"), whole[:64])
    assert regard.Model.load(minilm).info.embedding_width == 64


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sentence_xlm-roberta_config.json", {"max_seq_length": 4}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 4}}}),
        ("sentence_bert_config.json", {"processing_kwargs": {"common": {"max_length": 4}}}),
        ("sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 4}}),
        ("tokenizer_config.json", {"model_max_length": 4}),
    ],
)
def test_a_length_counts_wherever_it_stands(minilm, name, settings):
    short = regard.Model.load(minilm).embed("salt water")
    (minilm / "sentence_bert_config.json").unlink()
    change(minilm / name, **settings)
    assert np.array_equal(embed_as_the_library_does(minilm, "salt water mist"), short)
    assert regard.Model.load(minilm).info.embedding_length == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"processing_kwargs": {"text": {"add_special_tokens": False}}},
        {"processing_kwargs": {"text": {"truncation": False}}, "max_seq_length": 4},
        {"processor_kwargs": {"truncation_side": "left"}, "max_seq_length": 4},
        {"processor_kwargs": {"do_lower_case": False}},
        {"model_args": {"trust_remote_code": True}, "tokenizer_args": {"trust_remote_code": True}},
        {"processor_kwargs": {"do_lower_case": False}, "do_lower_case": True},
    ],
)
def test_other_settings_of_the_module(minilm, settings):
    change(minilm / "sentence_bert_config.json", **settings)
    embed_as_the_library_does(minilm, "Salt water Mist [MASK] ΟΔΟΣ")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "'prompts'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
        ("config_sentence_transformers.json", {"truncate_dim": "64"}, "truncate_dim"),
        ("sentence_bert_config.json", {"model_args": {"is_decoder": True}}, "is_decoder"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("1_Pooling/config.json", {"include_prompt": "no"}, "include_prompt"),
        ("tokenizer_config.json", {"strip_accents": "no"}, "strip_accents"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"a": 1}}, "added_tokens_decoder"),
        ("adapter_config.json", {"peft_type": "LORA"}, "merge the adapter"),
    ],
)
def test_a_refusal_names_the_file_and_the_key(minilm, name, settings, message):
    change(minilm / name, **settings)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        regard.Model.load(minilm).embed("a")


def test_null_is_no_value(minilm):
    before = regard.Model.load(minilm).embed("a")
    change(minilm / "config_sentence_transformers.json", prompts=None, default_prompt_name="query")
    assert np.array_equal(regard.Model.load(minilm).embed("a"), before)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "1_Pooling/config.json",
    ],
)
def test_an_unknown_key_gets_a_warning(minilm, name):
    change(minilm / name, sharpness=[2])
    with pytest.warns(UserWarning, match=f"{name}.*does not know.*sharpness"):
        regard.Model.load(minilm).embed("a")


def test_a_reranker_is_named_as_one(tmp_path):
    (tmp_path / "in").write_text("a tide")
    arguments = ["embed", "cross-encoder/ms-marco-MiniLM-L6-v2", tmp_path / "in"]
    said = python("-m", "regard", *arguments).stderr.splitlines()
    assert said[0].startswith("warning: this model is for scoring")
    assert said[1].startswith("Embedded 1 text")


def test_embedding_with_a_chat_model_tells_of_the_difference(folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.warns(UserWarning, match="sentence-transformers would put each text in"):
        regard.Model.load(folder).embed("a")


def test_offline_a_file_that_was_never_fetched_is_named(original, tmp_path):
    repository = tmp_path / original.parents[1].name
    snapshot = repository / "snapshots" / original.name
    snapshot.mkdir(parents=True)
    shutil.copytree(original.parents[1] / "refs", repository / "refs")
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (snapshot / name).symlink_to(original / name)
    code = f"""
        import regard
        try:
            print(regard.Model.load({MINILM!r}).embed("a").shape)
        except ValueError as error:
            print(error)
    """
    assert "has no modules.json" in script(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert script(code, HF_HUB_OFFLINE="1") == "(384,)"


def test_offline_what_the_model_lacks_is_not_missed():
    regard.Model.load("openai-community/gpt2")
    code = """
        import warnings, regard
        warnings.simplefilter("error")
        model = regard.Model.load("openai-community/gpt2")
        print(model.embed("a").shape, repr(model.generate("a", 0)))
    """
    assert script(code, HF_HUB_OFFLINE="1") == "(768,) ''"


def test_a_setting_for_embedding_stops_only_that(folder):
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Dense"}]')
    model = regard.Model.load(folder)
    assert model.generate("a", 1)
    with pytest.raises(ValueError, match=r"modules\.json"):
        model.embed("a")


@pytest.mark.parametrize("penalty", [1.1, 3.0])
def test_the_repetition_penalty_applies_in_greedy_decoding(folder, model, tmp_path, penalty):
    change(folder / "generation_config.json", repetition_penalty=penalty)
    ours, stock = regard.Model.load(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = stock.generate(torch.tensor([ours.encode(STORY)]), max_new_tokens=40, do_sample=False)
    made = ours.generate(STORY, 40)
    assert STORY + made == ours.decode(ids[0])
    assert made != model.generate(STORY, 40)
    ours.generate(STORY, 0, save_context=tmp_path / "context")
    assert ours.generate("", 40, context=tmp_path / "context") == made


def test_a_setting_for_generation_stops_only_that(folder):
    change(folder / "generation_config.json", no_repeat_ngram_size=3, num_beams=4)
    model = regard.Model.load(folder)
    assert model.logits([1]).shape == (1, 400)
    with pytest.raises(ValueError, match=r"generation_config\.json.*no_repeat_ngram_size"):
        model.generate("a")


def test_an_empty_rope_scaling_leaves_rope_parameters_to_count(tmp_path):
    stock = save_tiny(tmp_path, "llama3")
    change(tmp_path / "config.json", rope_scaling={})
    assert (regard.Model.load(tmp_path).logits(IDS) - stock(IDS).logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("family", "stored"),
    [("llama3", "model.embed_tokens.weight"), ("gpt2", "transformer.wte.weight")],
)
def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path, family, stored):
    save_tiny(tmp_path, family)
    before = regard.Model.load(tmp_path).logits(IDS)
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    weights["lm_head.weight"] = weights.pop(stored)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    assert torch.equal(regard.Model.load(tmp_path).logits(IDS), before)


def test_metadata_may_be_null(folder, model):
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8:end]) | {"__metadata__": None}).encode()
    (folder / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + data[end:]
    )
    assert torch.equal(regard.Model.load(folder).logits(IDS), model.logits(IDS))
