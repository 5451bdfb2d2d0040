"""Models that are quantised as they load."""

import numpy as np
import pytest

import regard
from helpers import DATA, TINY, command, refusal, script
from regard._bench.quantised.generating import accuracy, real_texts
from regard._model.demo import demo_text
from tiny_models import FAMILIES, save_tiny

IDS = np.arange(130) ** 2 % 397
STORY = demo_text()[:200]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_stays_near_float32(family, tmp_path):
    # Rows of more than a segment, which end within a unit.
    sizes = {"n_embd": 272} if family == "gpt2" else {"hidden_size": 272}
    save_tiny(tmp_path, family, sizes=sizes, noise=0.03)
    plain = regard.Model.load(tmp_path)
    exact = plain.logits(IDS)
    # Norms on the queries and keys sharpen a random model's attention, so rounding counts more.
    sharp = 1.35 if family in ("qwen3", "gemma3") else 1
    for how, error, size in (("int8", 0.035, 0.42), ("int4", 0.2, 0.34)):
        ours = regard.Model.load(tmp_path, quantize=how)
        assert 0 < np.linalg.norm(ours.logits(IDS) - exact) < sharp * error * np.linalg.norm(exact)
        assert ours.info.weight_bytes < size * plain.info.weight_bytes
        assert how in ours.info.quantization
    assert plain.info.quantization == ""


@pytest.mark.parametrize(
    ("name", "how", "bound"),
    [
        ("openai-community/gpt2", "int8", 0.03),
        # llama.cpp's Q8_0 and Q4_0 have 0.0040 and 0.218 on these texts.
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "int8", 0.004),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", "int4", 0.2, marks=pytest.mark.slow),
    ],
)
def test_the_divergence_of_real_models(name, how, bound):
    plain, ours = (regard.Model.load(name, quantize=each) for each in (None, how))
    ids = real_texts(plain)
    assert accuracy(plain.logits(ids), ours.logits(ids), ids)["KL divergence"] < bound


def test_embeddings_keep_their_direction_and_their_bits():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    plain, ours = (regard.Model.load(name, quantize=each) for each in (None, "int8"))
    texts = [*demo_text().split(". "), demo_text(), "?", "Прилив 潮 🌊"]
    together = ours.embed(texts)
    assert (together * plain.embed(texts)).sum(1).min() > 0.998
    np.testing.assert_array_equal(together, [ours.embed(text) for text in texts])


def test_logits_have_the_same_bits_on_any_threads(saved_llama):
    code = f"""
        import hashlib, regard
        model = regard.Model.load({str(saved_llama)!r}, quantize="int4")
        print(hashlib.sha256(model.logits(list(range(150)))).hexdigest())
    """
    assert script(code, REGARD_NUM_THREADS="1") == script(code, REGARD_NUM_THREADS="5")


def test_a_context_knows_how_its_model_was_quantised(saved_llama, model, tmp_path):
    int8, int4 = (regard.Model.load(saved_llama, quantize=how) for how in ("int8", "int4"))
    int8.generate(STORY, 0, save_context=tmp_path / "a")
    assert int8.generate(" and", 5, context=tmp_path / "a") == int8.generate(f"{STORY} and", 5)
    for other in (int4, model):
        with pytest.raises(ValueError, match=r"another model.* in int8"):
            other.generate(" and", 5, context=tmp_path / "a")


def test_a_context_in_int4_opens():
    ours = regard.Model.load(TINY, quantize="int4")
    continued = ours.generate(" came", 5, context=DATA / "context-v1-int4.safetensors")
    assert continued == ours.generate("The tide came", 5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": "Q4_0"}, ValueError, "'Q4_0', expected int8 or int4"),
        ({"quantize": True}, TypeError, "quantize"),
        ({"quantize": "int8", "dtype": "float16"}, ValueError, "at most one"),
        ({"dtype": "int8"}, ValueError, "or quantize='int8'"),
        ({"tokenizer": DATA / "mixed-v3.gguf"}, ValueError, "tokenizer is a GGUF file"),
        ({"tokenizer": "absent.json"}, FileNotFoundError, "there is no file"),
        ({"revision": "main"}, ValueError, "revision is given"),
        ({"tokenizer": DATA / "absent"}, FileNotFoundError, "absent"),
    ],
)
def test_bad_options_name_their_cause(options, error, message):
    with pytest.raises(error, match=message):
        regard.Model.load(TINY, **options)


def test_the_commands_quantise(tmp_path):
    ours = regard.Model.load(TINY, quantize="int4")
    (tmp_path / "a.txt").write_text("The tide came in.")
    command("embed", TINY, tmp_path / "a.txt", "-o", tmp_path / "a.npy", "--quantize", "int4")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), ours.embed(["The tide came in."]))
    text = command("generate", TINY, "The tide", "--quantize", "int4", "--max-tokens", "9")
    assert ours.generate("The tide", 9).strip() in text
    assert "expected int8 or int4" in refusal("generate", TINY, "The tide", "--quantize", "int2")
