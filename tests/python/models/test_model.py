"""`regard.Model`, on small random models."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch

import regard
from helpers import DATA, change
from regard._model.demo import demo_text
from tiny_models import FAMILIES, save_tiny

IDS = torch.arange(2 * 130).reshape(2, 130) ** 2 % 397
STORY = demo_text()[:200]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(family, tmp_path):
    stock = save_tiny(tmp_path, family)
    ours = regard.Model.load(tmp_path)
    assert (ours.logits(IDS) - stock(IDS).logits).abs().max() < 1e-4
    if ours.info.generates:
        prompt = ours.encode(STORY)
        ids = stock.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0]
        assert STORY + ours.generate(STORY, 20) == ours.decode(ids)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_sharded_sixteen_bit_weights_stay_so(family, dtype, tmp_path):
    stock = save_tiny(tmp_path, family, dtype, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    ours, wide = (regard.Model.load(tmp_path, dtype=each) for each in (None, "float32"))
    assert ours.info.weight_bytes < 0.55 * wide.info.weight_bytes
    assert (ours.logits(IDS) - stock(IDS).logits).abs().max() < 1e-4
    assert torch.equal(ours.logits(IDS), wide.logits(IDS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "bloom"}, "model_type.*bloom.*expected gpt2"),
        ({"architectures": ["LlamaWithExperts"]}, "LlamaWithExperts"),
        ({"hidden_act": "mish"}, "hidden_act.*mish"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type.*dynamic"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "kv_heads is 3"),
        ({"num_hidden_layers": 3}, "lacks the weight.*layers.2.input_layernorm.weight"),
        ({"intermediate_size": 2**24}, r"layers.0.mlp.gate_proj.weight.*\(72, 48\)"),
    ],
)
def test_what_cannot_run_is_refused_by_name(folder, settings, message):
    change(folder / "config.json", **settings)
    with pytest.raises(ValueError, match=message):
        regard.Model.load(folder)


def test_damaged_folders_are_refused(folder):
    path = folder / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    weights["model.norm.weight"] = weights["model.norm.weight"].to(torch.int8)
    safetensors.torch.save_file(weights, path)
    with pytest.raises(ValueError, match=r"model.norm.weight.*int8"):
        regard.Model.load(folder)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        regard.Model.load(folder)
    path.unlink()
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        regard.Model.load(folder)
    with pytest.raises(FileNotFoundError, match="no folder"):
        regard.Model.load(folder / "absent")


def test_settings_may_have_a_byte_order_mark(folder, model):
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert regard.Model.load(folder).generate(STORY, 5) == model.generate(STORY, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([400]), "400"),
        (lambda model: model.logits([-1]), "-1"),
        (lambda model: model.logits([1.5]), "expected integers"),
        (lambda model: model.logits([1] * 161), "161 tokens.*window of 160"),
        (lambda model: model.generate("\1" * 170), "170 tokens.*window of 160"),
        (lambda model: model.generate(""), "no tokens"),
        (lambda model: model.generate("a", temperature=-1), "temperature"),
        (lambda model: model.generate("a", temperature=1, top_p=1.5), "top_p"),
        (lambda model: model.generate("a", beams=2), "argument 'beams'"),
        (lambda model: model.generate("a", chat=True), "the model has none"),
        (lambda model: model.encode(["a", "b"]), "use Model.embed"),
        (lambda model: model.embed(["a", None]), "text 1"),
        (lambda model: model.embed(["a", ""]), "text 1 has no tokens"),
    ],
)
def test_bad_calls_name_their_cause(model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)


def test_generation_ends_at_the_window_or_a_stop_token(folder, model):
    generation = model._generation("\1" * 150, max_tokens=None)
    list(generation.pieces())
    assert generation.generated == 11
    first = int(model.logits(model.encode(STORY))[-1].argmax())
    change(folder / "generation_config.json", eos_token_id=[399, first])
    assert regard.Model.load(folder).generate(STORY) == ""


def test_sampling_follows_its_seed(model):
    def sample(**options):
        return model.generate(STORY, 12, 1.0, **options)

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    assert sample(top_k=1) == sample(top_p=1e-9) == model.generate(STORY, 12)
    assert "".join(model.stream(STORY, 12, 1.0, seed=1)) == sample(seed=1)


def test_threads_share_a_model(model):
    with ThreadPoolExecutor(4) as pool:
        texts = set(pool.map(lambda _: model.generate(STORY, 10), range(8)))
    assert texts == {model.generate(STORY, 10)}


@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
)
def test_texts_are_pooled_as_the_folder_says(folder, mode):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    change(
        folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", pad_token="!"
    )
    stock = SentenceTransformer(modules=[Transformer(str(folder)), Pooling(48, mode)], device="cpu")
    stock.save(str(folder / "pooled"), create_model_card=False)
    texts = ["The tide", STORY, demo_text()]
    ours = regard.Model.load(folder / "pooled").embed(texts)
    np.testing.assert_allclose(ours, stock.encode(texts), atol=2e-4, rtol=1e-4)


def test_the_default_prompt_applies_without_a_prefix(model, folder):
    settings = folder / "config_sentence_transformers.json"
    change(settings, prompts={"query": "Asked: "}, default_prompt_name="query")
    prompted = regard.Model.load(folder)
    assert np.array_equal(prompted.embed("The tide"), model.embed("Asked: The tide"))
    assert np.array_equal(prompted.embed("The tide", "Told: "), model.embed("Told: The tide"))
    assert np.array_equal(prompted.embed("The tide", prefix=""), model.embed("The tide"))


def test_an_embedding_does_not_depend_on_its_company(model):
    texts = [STORY[:length] for length in range(1, 200)] * 2
    assert np.array_equal(model.embed(texts), [model.embed(text) for text in texts])
    assert model.embed([]).shape == (0, 48)


@pytest.mark.parametrize("cache_dtype", ["float32", "int8"])
def test_a_context_gives_the_same_continuation(model, tmp_path, cache_dtype):
    first, second = tmp_path / "first", tmp_path / "second"
    whole = model.generate(STORY + " and so on", 10, cache_dtype=cache_dtype)
    model.generate(STORY[:101], 3, save_context=first, cache_dtype=cache_dtype)
    model.generate(STORY[101:], 0, context=first, save_context=second)
    generation = model._generation(" and so on", max_tokens=10, context=second)
    assert generation.skipped >= len(model.encode(STORY)) - 1
    assert "".join(generation.pieces()) == whole


def test_a_context_keeps_its_chat_settings(folder, tmp_path):
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    )
    model = regard.Model.load(folder)
    for options in ({"system": "Be brief."}, {"chat": False}):
        model.generate(STORY, 0, save_context=tmp_path / "context", **options)
        resumed = model._generation(" on", max_tokens=1, context=tmp_path / "context")
        assert resumed.prompt == model._generation(STORY + " on", max_tokens=1, **options).prompt
    model.generate(STORY, 0, save_context=tmp_path / "context", system="Be brief.")
    resumed = model._generation(" on", max_tokens=1, context=tmp_path / "context", chat=True)
    assert model.decode(resumed.prompt).startswith("<Be brief.>")


def test_a_context_of_another_model_is_refused(model, folder, tmp_path):
    path = tmp_path / "context"
    model.generate(STORY, 0, save_context=path)
    regard.Model.load(folder).generate("", 1, context=path)
    others = [regard.Model.load(folder, dtype="bfloat16")]
    change(folder / "config.json", rms_norm_eps=0.1)
    others.append(regard.Model.load(folder))
    save_tiny(folder, "llama", seed=1)
    for other in [*others, regard.Model.load(folder)]:
        with pytest.raises(ValueError, match="made by another model"):
            other.generate("", context=path)
    regard.KVCache(2, 2, 16).save(path)
    with pytest.raises(ValueError, match="not a saved context"):
        model.generate("", context=path)


def test_a_context_of_version_1_opens():
    model = regard.Model.load(DATA / "trained-v1")
    generation = model._generation(" the", max_tokens=8, context=DATA / "context-v1.safetensors")
    assert generation.skipped == len(model.encode("The tide is"))
    assert "".join(generation.pieces()) == model.generate("The tide is the", 8)


def test_a_masked_model_without_its_head_still_embeds(tmp_path):
    save_tiny(tmp_path, "bert")
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    body = {name: tensor for name, tensor in weights.items() if not name.startswith("cls.")}
    assert len(body) < len(weights)
    expected = regard.Model.load(tmp_path).embed("The tide")
    safetensors.torch.save_file(body, tmp_path / "model.safetensors")
    headless = regard.Model.load(tmp_path)
    np.testing.assert_array_equal(headless.embed("The tide"), expected)
    with pytest.raises(ValueError, match="has no language model's head"):
        headless.logits([1, 2])


def test_a_saved_context_is_exact(model, tmp_path):
    with pytest.raises(ValueError, match="expected 0 for a saved context"):
        model.generate("The tide", tolerance=0.1, save_context=tmp_path / "context")
