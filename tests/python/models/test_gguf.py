"""Models in GGUF files."""

import re
import shutil
import struct
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st

import regard
from gguf_files import convert, convert_tokenizer, stored_as, write
from helpers import DATA, command, refusal
from tiny_models import save_tiny

IDS = np.arange(70) ** 2 % 397
QUANTISED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL"]
KEPT = DATA / "mixed-v3.gguf"


@pytest.fixture
def tiny(saved_llama):
    metadata, tensors = convert(saved_llama)
    return metadata | convert_tokenizer(saved_llama / "tokenizer.json", pre="gpt-2"), tensors


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows are whole units of every type."""
    folder = tmp_path_factory.mktemp("wide")
    save_tiny(folder, "llama", sizes={"hidden_size": 256, "intermediate_size": 512, "head_dim": 64})
    metadata, tensors = convert(folder)
    return metadata, {name: x / 4 if x.ndim == 2 else x for name, x in tensors.items()}


def quantised_and_twin(folder, metadata, tensors, kinds):
    """The matrices take the types in turn. The twin has the package's reading of them."""
    stored, plain = dict(tensors), dict(tensors)
    for turn, name in enumerate(name for name, x in tensors.items() if x.ndim == 2):
        kind = Type[kinds[turn % len(kinds)]]
        stored[name] = stored_as(kind, tensors[name]), kind
        plain[name] = gguf.dequantize(*stored[name]).astype(np.float32)
    files = write(folder / "a.gguf", metadata, stored), write(folder / "b.gguf", metadata, plain)
    return [regard.Model.load(path) for path in files]


@pytest.mark.parametrize(
    "family", ["gpt2", "bert", "llama", "llama3", "qwen2", "qwen3", "mistral", "gemma3"]
)
def test_each_family_matches_transformers(family, tmp_path):
    stock = save_tiny(tmp_path, family).requires_grad_(False)
    path = write(tmp_path / "a.gguf", *convert(tmp_path))
    ours = regard.Model.load(path, tokenizer=tmp_path)
    if family == "bert":
        states = stock.bert(torch.tensor([ours.encode("The tide came in.")])).last_hidden_state
        np.testing.assert_allclose(ours.embed("The tide came in."), states[0].mean(0), atol=1e-4)
    else:
        np.testing.assert_allclose(
            ours.logits(IDS), stock(torch.tensor(IDS[None])).logits[0], atol=1e-4
        )


@pytest.mark.parametrize("kind", ["F16", "BF16", *QUANTISED])
def test_weights_are_those_that_the_package_reads(kind, wide, tmp_path):
    metadata, tensors = wide
    # The blocks add nothing, so the embedding's rows reach the output.
    silent = {name: x * (name[:4] != "blk." or "norm" not in name) for name, x in tensors.items()}
    models = quantised_and_twin(tmp_path, metadata, silent, [kind])
    rows = np.empty((2, 400, 256), np.float32)
    for model, out in zip(models, rows, strict=True):
        arrays = regard._arrays.views(ids=np.arange(400), offsets=np.arange(401), out=out)
        model._model.embed(arrays)
    np.testing.assert_allclose(*rows, atol=1e-5)


@pytest.mark.parametrize(
    "kinds", [*([x] for x in QUANTISED), ["F32", "F16", "BF16", *QUANTISED]], ids="+".join
)
def test_a_quantised_file_is_near_its_twin_and_as_small_as_its_file(kinds, wide, tmp_path):
    ours, twin = quantised_and_twin(tmp_path, *wide, kinds)
    exact = twin.logits(IDS)
    assert 0 < np.linalg.norm(ours.logits(IDS) - exact) < 0.025 * np.linalg.norm(exact)
    assert ours.info.quantization == ", ".join(sorted(set(kinds) & set(QUANTISED)))
    assert ours.info.weight_bytes < 1.05 * (tmp_path / "a.gguf").stat().st_size


def test_a_file_has_all_that_it_takes_to_chat(tiny, model, tmp_path):
    metadata, tensors = tiny
    template = {"tokenizer.chat_template": "{{ messages[0].content }} then"}
    path = write(tmp_path / "a.gguf", metadata | template, tensors)
    expected = model.generate("The tide then", 9)
    assert regard.Model.load(path).generate("The tide", 9) == expected
    assert expected.strip() in command("generate", path, "The tide", "--max-tokens", "9")


def test_a_stop_token_ends_the_text(tiny, model, tmp_path):
    first = int(model.logits(model.encode("The tide"))[-1].argmax())
    path = write(tmp_path / "a.gguf", tiny[0] | {"tokenizer.ggml.eos_token_id": first}, tiny[1])
    assert regard.Model.load(path).generate("The tide") == "" != model.generate("The tide", 1)


@pytest.mark.parametrize(
    ("name", "keys"), [("sha256-01", {}), ("A.GGUF", {"general.alignment": 4096})]
)
def test_any_name_and_alignment(tiny, model, tmp_path, name, keys):
    ours = regard.Model.load(write(tmp_path / name, tiny[0] | keys, tiny[1]))
    np.testing.assert_array_equal(ours.logits(IDS), model.logits(IDS))


def test_any_part_opens_the_whole(tiny, model, tmp_path):
    write(tmp_path / "a.gguf", *tiny, split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for part in parts:
        ours = regard.Model.load(part)
        assert ours.generate("The tide", 4) == model.generate("The tide", 4)
    parts[1].rename(tmp_path / "b.gguf")
    with pytest.raises(FileNotFoundError, match="a-00002-of-00003"):
        regard.Model.load(parts[0])
    with pytest.raises(ValueError, match="one of 3 parts, expected a name that ends in -00002"):
        regard.Model.load(tmp_path / "b.gguf")


def test_a_file_on_the_hub_is_fetched_with_its_parts(tiny, model, tmp_path, monkeypatch):
    write(tmp_path / "a.gguf", *tiny, split_max_tensors=12)
    asked = []

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        path = tmp_path / "snapshots" / "c0ffee" / file
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(tmp_path / Path(file).name, path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    ours = regard.Model.load("some/model/f32/a-00002-of-00002.gguf", revision="v1")
    assert ours.generate("The tide", 4) == model.generate("The tide", 4)
    assert asked == [
        ("some/model", "f32/a-00001-of-00002.gguf", "v1"),
        ("some/model", "f32/a-00002-of-00002.gguf", "c0ffee"),
    ]


def test_plain_matrices_can_be_quantised_and_others_stay(tiny, saved_llama, tmp_path):
    path = write(tmp_path / "a.gguf", *tiny)
    ours, same = (regard.Model.load(x, quantize="int4") for x in (path, saved_llama))
    np.testing.assert_array_equal(ours.logits(IDS), same.logits(IDS))
    with pytest.warns(UserWarning, match="quantize does not change the matrices"):
        assert "Q4_0" in regard.Model.load(KEPT, quantize="int8").info.quantization


def test_linear_rotary_scaling_slows_every_wave(tiny, tmp_path):
    metadata, tensors = tiny
    keys = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}
    divisors = {"rope_freqs.weight": np.full(8, 4, np.float32)}
    scaled = regard.Model.load(write(tmp_path / "a.gguf", metadata | keys, tensors))
    divided = regard.Model.load(write(tmp_path / "b.gguf", metadata, tensors | divisors))
    np.testing.assert_array_equal(scaled.logits(IDS), divided.logits(IDS))


ZEROS = np.zeros((1, 256), np.float32)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "mamba.*expected gpt2, llama"),
        ({"general.type": "adapter"}, {}, "general.type.*adapter"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.rope.dimension_count": 8}, {}, "rope.dimension_count"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv"),
        ({"llama.rope.freq_base": float("nan")}, {}, "freq_base"),
        ({"llama.block_count": 3}, {}, "lacks the weight.*blk.2"),
        ({"llama.block_count": 1}, {}, "blk.1.*has no place for"),
        ({"llama.feed_forward_length": 2**24}, {}, r"ffn_gate.*\(72, 48\)"),
        ({}, {"blk.0.attn_q_norm.weight": ZEROS[0]}, "attn_q_norm.*has no place for"),
        ({}, {"rope_freqs.weight": ZEROS[0, :8]}, "rope_freqs.*positive"),
        ({}, {"output.weight": (np.zeros((1, 110), np.uint8), Type.Q3_K)}, "of type Q3_K"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tiny, tmp_path, keys, tensors, message):
    path = write(tmp_path / "a.gguf", tiny[0] | keys, tiny[1] | tensors)
    with pytest.raises(ValueError, match=f"a.gguf.*{message}"):
        regard.Model.load(path)


def test_every_other_type_is_named_as_the_package_names_it(tmp_path):
    for kind in set(Type) - {Type[name] for name in ("F32", "F16", "BF16", *QUANTISED)}:
        unit = np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        path = write(tmp_path / "a.gguf", {"general.architecture": "llama"}, {"x": (unit, kind)})
        with pytest.raises(ValueError, match=f"of type {kind.name}, expected one of F32"):
            regard.Model.load(path)


def test_an_unknown_key_gets_a_warning(tiny, tmp_path):
    with pytest.warns(UserWarning, match="llama.sharpness"):
        regard.Model.load(write(tmp_path / "a.gguf", tiny[0] | {"llama.sharpness": 2}, tiny[1]))


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"", "does not begin with GGUF"),
        (b"<!DOCTYPE html>", "does not begin with GGUF"),
        (b"GGUF" + struct.pack("<I", 1), "version 1, expected 2 or 3"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensors, expected at most"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**40), "bytes in a name"),
        (b"GGUF" + struct.pack("<IQQQcIQ", 3, 0, 1, 1, b"a", 8, 2**63), "cut short"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"a", 9, 8, 2**32), "elements in an array"),
        (KEPT.read_bytes()[:-40], "ends before its tensor"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_absurd_header_is_refused(tmp_path, start, message):
    (tmp_path / "a.gguf").write_bytes(start)
    with pytest.raises(ValueError, match=f"a.gguf.*{message}"):
        regard.Model.load(tmp_path / "a.gguf")


@given(st.dictionaries(st.integers(0, 2047), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_file_runs_or_is_refused(tmp_path, changes):
    data = bytearray(KEPT.read_bytes())
    for place, value in changes.items():
        data[place] = value
    (tmp_path / "a.gguf").write_bytes(data)
    try:
        outcome = regard.Model.load(tmp_path / "a.gguf").generate("ab", 2)
    except (ValueError, UserWarning) as error:
        outcome = None
        message = str(error)
    assert isinstance(outcome, str) or re.search("a.gguf|^generate: ", message)


def test_the_command_refuses_in_one_line(tmp_path):
    assert "there is no file" in refusal("generate", tmp_path / "absent.gguf", "The tide")
    assert "name one of its GGUF files" in refusal("generate", DATA, "The tide")


def test_a_context_of_a_file_opens():
    ours = regard.Model.load(KEPT)
    continued = ours.generate("b", 5, context=DATA / "context-v1-gguf.safetensors")
    assert continued == ours.generate("abab", 5)
