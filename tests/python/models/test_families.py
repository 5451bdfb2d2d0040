"""What only some families have: windows, an encoder, a classifier's head, and older settings."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
import transformers

import regard
from helpers import DATA, ROOT, TINY, change, command, python, refusal
from regard._model.demo import demo_text
from tiny_models import FAMILIES, save_tiny

IDS = torch.arange(2 * 150).reshape(2, 150) ** 2 % 397
STORY = demo_text()[:200]


def assert_matches(folder, kind):
    stock = kind.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")
    assert (regard.Model.load(folder).logits(IDS) - stock(IDS).logits).abs().max() < 1e-4


@pytest.mark.parametrize("family", ["t5", "flan-t5"])
def test_t5_matches_transformers(family, tmp_path):
    stock, ours = save_tiny(tmp_path, family), regard.Model.load(tmp_path)
    source = IDS.flip(1)[:, :140]
    expected = stock(source, decoder_input_ids=IDS).logits
    assert (ours.logits(IDS, source=source) - expected).abs().max() < 1e-4 * expected.abs().max()
    ids = torch.tensor([ours.encode(STORY)])
    made = stock.generate(ids, max_new_tokens=20, do_sample=False)[0, 1:]
    assert ours.generate(STORY, 20) == ours.decode(made)
    states = stock.encoder(ids).last_hidden_state[0].detach()
    np.testing.assert_allclose(ours.embed(STORY), states.mean(0), atol=1e-4)
    with pytest.raises(ValueError, match="source is missing"):
        ours.logits(IDS)
    with pytest.raises(ValueError, match="takes no context"):
        ours.generate(STORY, save_context=tmp_path / "context")


def test_the_text_of_a_gemma_that_sees_images(tmp_path):
    assert_matches(tmp_path, type(save_tiny(tmp_path, "gemma3-vision")))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": None}),
        ("qwen2-window", {"layer_types": None}),
        (
            "qwen3",
            {
                "rope_scaling": {
                    "rope_type": "yarn",
                    "factor": 2.0,
                    "truncate": False,
                    "beta_fast": 4,
                }
            },
        ),
        (
            "qwen3",
            {"rope_scaling": {"type": "yarn", "factor": 8.0, "mscale": 2.0, "mscale_all_dim": 0.5}},
        ),
        (
            "gemma3",
            {"layer_types": None, "sliding_window_pattern": 2, "query_pre_attn_scalar": 5}
            | {"rope_parameters": None, "rope_theta": 700, "rope_local_base_freq": 50}
            | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        ),
        (
            "modernbert",
            {"layer_types": None, "global_attn_every_n_layers": 2, "rope_parameters": None}
            | {"global_rope_theta": 800, "local_rope_theta": 30},
        ),
    ],
)
def test_other_forms_of_the_settings(family, settings, tmp_path):
    kind = type(save_tiny(tmp_path, family))
    before = regard.Model.load(tmp_path).logits(IDS)
    change(tmp_path / "config.json", **settings)
    assert_matches(tmp_path, kind)
    assert family == "qwen2-window" or not torch.equal(
        regard.Model.load(tmp_path).logits(IDS), before
    )


def test_a_window_layer_holds_only_its_window_and_contexts_still_work(tmp_path):
    save_tiny(tmp_path, "gemma3", sizes={"max_position_embeddings": 9000})
    model, path, text = regard.Model.load(tmp_path), tmp_path / "context", demo_text() * 4
    model.generate(text, 0, save_context=path)
    cache = regard.KVCache.load(path)
    assert cache.windows == (20, 0)
    assert cache.bytes_used < (cache.length(0) + 1024 + 3 * 64) * 2 * 2 * 16 * 4
    assert cache.length(0) > 3000
    resumed = model._generation(" the", max_tokens=30, context=path)
    assert resumed.skipped > 3000
    assert "".join(resumed.pieces()) == model.generate(text + " the", 30)


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name not in ("llama3", "qwen2-window")]
)
def test_classifiers_match_transformers(family, tmp_path):
    labels = {"id2label": dict(enumerate("abc")), "pad_token_id": 1}
    task = "Text" * (family == "gemma3") + "ForSequenceClassification"
    pooling = {"classifier_pooling": "mean"} if family == "modernbert" else {}
    stock = save_tiny(tmp_path, family, task=task, sizes=labels | pooling)
    ours = regard.Model.load(tmp_path)
    texts = ["The tide", STORY, 'so ""']  # The last ends in the padding's id.
    expected = [stock(torch.tensor([ours.encode(text)])).logits[0].detach() for text in texts]
    np.testing.assert_allclose(ours.classify(texts), torch.stack(expected), atol=1e-4)
    assert np.array_equal(ours.classify(STORY), ours.classify(texts)[1])
    assert ours.info.labels == ("a", "b", "c")
    with pytest.raises(ValueError, match="has 3 labels"):
        ours.rerank("a", ["b"])


def test_a_model_without_that_head_says_so(model):
    with pytest.raises(ValueError, match="no classifier's head"):
        model.classify(["a"])


@pytest.mark.parametrize("family", ["modernbert", "t5"])
def test_the_quantised_model_is_near_the_exact_one(family, tmp_path):
    """ModernBERT's joined matrices begin within a panel here."""
    save_tiny(tmp_path, family, noise=0.03)
    source = {"source": IDS} if family == "t5" else {}
    exact, rough = (
        regard.Model.load(tmp_path, quantize=x).logits(IDS, **source) for x in (None, "int8")
    )
    assert 0 < (exact - rough).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("family", ["mistral", "mpnet", "t5"])
def test_inspection_follows_windows_and_relative_biases(family, tmp_path):
    from regard._report.native import NativeSubject

    stock, found = save_tiny(tmp_path, family), []
    NativeSubject(regard.Model.load(tmp_path)).observe(
        IDS[0].tolist(),
        lambda x: found.append(regard.attention_weights(x.q, x.k, **x.options)),
    )
    weights = getattr(stock, "encoder", stock)(IDS[:1], output_attentions=True).attentions
    np.testing.assert_allclose(found, torch.cat(weights).detach(), atol=1e-4)


def test_a_model_is_pickled_as_its_name_and_options(folder):
    model = regard.Model.load(folder, quantize="int8")
    pickled = pickle.dumps(model)
    assert len(pickled) < 500
    assert torch.equal(pickle.loads(pickled).logits(IDS), model.logits(IDS))
    assert copy.deepcopy(model) is model
    change(folder / "config.json", rms_norm_eps=0.1)
    with pytest.raises(ValueError, match="no longer the model that was pickled"):
        pickle.loads(pickled)


def test_pickles_and_caches_of_each_version_open(monkeypatch):
    monkeypatch.chdir(DATA)
    model, mask = pickle.loads((DATA / "pickles-v1.pkl").read_bytes())
    assert model.generate("The tide", 5) == regard.Model.load(TINY).generate("The tide", 5)
    expected = regard.BlockMask.window(200, (30, 5), 2)
    assert np.array_equal(mask.to_dense(), expected.to_dense())
    assert np.array_equal(pickle.loads(pickle.dumps(expected)).to_dense(), expected.to_dense())

    cache = regard.KVCache.load("kv-cache-v2.safetensors")
    assert (cache.windows, cache.length(0)) == ((3, 0), 70)
    q = np.zeros((1, 1, 1, 2), np.float32)  # Each value is its token's index.
    assert [cache.attend([0], q, at, window=(x, 0))[0, 0, 0, 0] for at, x in ((0, 2), (1, 69))] == [
        68,
        34.5,
    ]


def test_the_dask_example(tmp_path):
    lines = [x for x in demo_text().splitlines() if x.strip()]
    for part in range(2):
        (tmp_path / f"{part}.txt").write_text("\n".join(lines[part::2]))
    result = python(ROOT / "examples/dask_corpus.py", TINY, tmp_path / "*.txt", tmp_path / "out")
    assert result.stdout == f"Embedded {len(lines)} texts.\n", result.stderr
    assert np.array_equal(
        np.load(tmp_path / "out/00001.npy"), regard.Model.load(TINY).embed(lines[1::2])
    )


def test_the_rerank_command(tmp_path):
    save_tiny(tmp_path, "bert", task="ForSequenceClassification", sizes={"num_labels": 1})
    texts = ["The tide", STORY, "so \x1b on"]
    (tmp_path / "a.csv").write_text(
        "id,body\n" + "".join(f'{at},"{x}"\n' for at, x in enumerate(texts))
    )
    printed = command(
        "rerank", tmp_path, "Why?", tmp_path / "a.csv", "--field", "body", "--top", "2"
    )
    scores = regard.Model.load(tmp_path).rerank("Why?", [x.strip() for x in texts])
    assert [
        (int(x["id"]), np.float32(x["score"])) for x in map(json.loads, printed.splitlines())
    ] == sorted(enumerate(scores), key=lambda x: -x[1])[:2]
    assert "no classifier's head" in refusal(
        "rerank", TINY, "Why?", tmp_path / "a.csv", "--field", "body"
    )


def test_a_tokenizer_from_a_list_of_word_pieces(tmp_path):
    save_tiny(tmp_path, "distilbert")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_bytes(
        b"[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n[MASK]\r\ntide\r\n##s\r\n"
    )
    text = "Tides [MASK] tidé!"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert regard.Model.load(tmp_path).encode(text) == expected == [2, 5, 6, 4, 5, 1, 3]
