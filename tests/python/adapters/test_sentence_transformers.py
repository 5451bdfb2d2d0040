import pickle

import numpy as np
import pytest
import sentence_transformers as stock
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers.sentence_transformer import modules

import regard
from helpers import change, script
from regard._model.demo import demo_text
from regard.sentence_transformers import CrossEncoder, SentenceTransformer
from tiny_models import save_tiny

TEXTS = ["The tide", demo_text()[:300], demo_text()]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = [("Why tides?", text) for text in [*TEXTS, "", demo_text() * 9]] + [(demo_text(), "a")]


def close(ours, theirs):
    assert type(ours) is type(theirs)
    np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """With several poolings, Dense modules, prompts that are not pooled, and lengths by task."""
    folder = tmp_path_factory.mktemp("sentence")
    save_tiny(folder, "t5-encoder")
    change(
        folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", pad_token="!"
    )
    modes = ("lasttoken", "weightedmean", "cls", "max", "mean_sqrt_len_tokens")
    steps = [
        modules.Transformer(str(folder), max_seq_length=100, query_length=12),
        modules.Pooling(48, modes, include_prompt=False),
        modules.Dense(240, 40, use_residual=True),
        modules.Normalize(),
        modules.Dense(40, 40, False, torch.nn.GELU(), use_residual=True),
    ]
    prompts = {"query": "Asked:", "document": "Told:", "other": "So:"}
    model = stock.SentenceTransformer(
        modules=steps, device="cpu", prompts=prompts, default_prompt_name="other", truncate_dim=20
    )
    model.save(str(folder / "saved"), create_model_card=False)
    return str(folder / "saved")


@pytest.mark.parametrize("method", ["encode", "encode_query", "encode_document"])
def test_encoding_follows_its_arguments(saved, method):
    models = SentenceTransformer(saved), stock.SentenceTransformer(saved, device="cpu")
    for arguments in (
        {},
        {"prompt": "", "truncate_dim": 30, "batch_size": 2},
        {"prompt_name": "query", "normalize_embeddings": True, "convert_to_tensor": True},
        {"convert_to_numpy": False},
    ):
        for inputs in (TEXTS, TEXTS[0]):
            close(*(getattr(model, method)(inputs, **arguments) for model in models))
    for model in models:
        model.max_seq_length = 20
    close(*(getattr(model, method)(TEXTS) for model in models))
    assert models[0].get_embedding_dimension() == 20


def test_the_native_model_has_the_same_modules(saved):
    close(
        regard.Model.load(saved).embed(TEXTS),
        stock.SentenceTransformer(saved, device="cpu").encode(TEXTS),
    )


@pytest.mark.parametrize("name", ["cosine", "dot", "euclidean", "manhattan"])
def test_similarities(saved, name):
    kinds = SentenceTransformer, stock.SentenceTransformer
    models = [kind(saved, device="cpu", similarity_fn_name=name) for kind in kinds]
    a, b = torch.randn(2, 3, 8)
    close(*(model.similarity(a[0], b) for model in models))
    close(*(model.similarity_pairwise(a, b) for model in models))
    close(models[0].similarity(a.numpy(), b.numpy()), models[1].similarity(a, b).numpy())


def test_what_would_change_the_result_is_refused(saved):
    model = pickle.loads(pickle.dumps(SentenceTransformer(saved)))
    for name, value in {
        "precision": "int8",
        "output_value": None,
        "device": "cuda",
        "x": 1,
    }.items():
        with pytest.raises(ValueError, match=f"does not support {name}="):
            model.encode("a", **{name: value})
    with pytest.raises(ValueError, match="no prompt 'absent'"):
        model.encode("a", "absent")
    with pytest.raises(ValueError, match="does not support model_kwargs"):
        SentenceTransformer(saved, model_kwargs={"dtype": "float16"})
    with pytest.raises(ValueError, match="no classifier's head"):
        CrossEncoder(saved)


@pytest.fixture(scope="module")
def rerankers():
    return CrossEncoder(RERANKER), stock.CrossEncoder(RERANKER, device="cpu")


def test_the_reranker_matches(rerankers, tmp_path):
    for arguments in ({}, {"activation_fn": torch.nn.Sigmoid(), "prompt": "Tell me: "}):
        close(*(model.predict(PAIRS, **arguments) for model in rerankers))
    close(*(model.predict(PAIRS[0], convert_to_tensor=True) for model in rerankers))
    ours, theirs = (model.rank("Why tides?", TEXTS, 2, True) for model in rerankers)
    assert ours == [pytest.approx(each, abs=1e-4) for each in theirs]
    close(rerankers[0]._model.rerank("Why tides?", TEXTS), rerankers[1].predict(PAIRS[:3]))
    rerankers[1].save(str(tmp_path), create_model_card=False)
    short = (
        kind(str(tmp_path), device="cpu", max_length=30)
        for kind in (CrossEncoder, stock.CrossEncoder)
    )
    close(*(model.predict(PAIRS) for model in short))


@settings(max_examples=60)
@given(st.integers(1, 20), st.integers(0, 20), st.integers(5, 30))
def test_pairs_are_cut_as_the_tokenizer_cuts_them(rerankers, first, second, length):
    pair = "a " * first, "b " * second
    (ids,), types, _ = rerankers[0]._model._pairs.encode([pair], length)
    expected = rerankers[1].tokenizer([pair], truncation=True, max_length=length)
    assert [[ids], [types]] == [expected.input_ids, expected.token_type_ids]


def test_several_labels(tmp_path):
    save_tiny(tmp_path, "bert", task="ForSequenceClassification", sizes={"num_labels": 3})
    change(
        tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", pad_token="!"
    )
    models = [kind(str(tmp_path), device="cpu") for kind in (CrossEncoder, stock.CrossEncoder)]
    close(*(model.predict(PAIRS[:3], apply_softmax=True) for model in models))


def test_it_needs_no_torch():
    code = f"""
        import sys
        from regard.sentence_transformers import CrossEncoder, SentenceTransformer
        model = SentenceTransformer("all-MiniLM-L6-v2")
        model.similarity(*model.encode(["a", "b"]))
        CrossEncoder({RERANKER!r}).rank("a", ["b"])
        print("torch" in sys.modules)
    """
    assert script(code) == "False"
