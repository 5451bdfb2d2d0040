"""The tokenizer in a GGUF file gives what the one that it was converted from gives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import regard
from gguf_files import convert, convert_tokenizer, tokenizer_keys, write
from regard._model.demo import demo_text
from regard._model.tokens import Tokens

TEXTS = [
    demo_text(),
    "",
    "  It's 12345.6\t\n\n  WE'LL see  ",
    "Прилив 潮 🌊 Café naïve",
    "<|im_start|>user\n[CLS] a<|endoftext|>[MASK] b ## c ##d",
]
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
WORDS = ["ab", "▁a", "bc", "▁▁", "abc", "▁ab", "cc", "▁abcc", "a", "b", "c", "▁"]
SENTENCEPIECE = tokenizer_keys(
    "llama",
    tokens=PIECES + WORDS,
    token_type=[2, 3, 3, *[6] * 256, *[1] * len(WORDS)],
    scores=[0.0] * len(PIECES) + [-float(rank) for rank in range(len(WORDS))],
)


def tokens_of(folder, keys):
    return Tokens(write(folder / "a.gguf", {"general.architecture": "llama"} | keys, {}))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("openai-community/gpt2", {"pre": "gpt-2"}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"pre": "smollm", "add_space_prefix": True}),
        ("sentence-transformers/all-MiniLM-L6-v2", {}),
        ("google-bert/bert-base-cased", {}),
    ],
)
def test_real_tokenizers(tmp_path, name, keys):
    path = Path(hf_hub_download(name, "tokenizer.json"))
    ours, stock = (
        tokens_of(tmp_path, convert_tokenizer(path, **keys)),
        Tokenizer.from_file(str(path)),
    )
    stock.no_padding()
    stock.no_truncation()
    for text in TEXTS:
        ids = stock.encode(text).ids
        assert ours.encode(text).tolist() == ids
        assert ours.decode(ids) == stock.decode(ids)
    assert ours.plain.encode("a").tokens == stock.encode("a").tokens


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return tokens_of(tmp_path_factory.mktemp("pieces"), SENTENCEPIECE)


@given(st.text("abc é", min_size=1, max_size=12))
def test_sentencepiece_joins_the_best_pair_first(sentencepiece, text):
    parts = list(f" {text}".replace(" ", "▁"))
    while pairs := [at for at in range(len(parts) - 1) if parts[at] + parts[at + 1] in WORDS]:
        at = min(pairs, key=lambda at: WORDS.index(parts[at] + parts[at + 1]))
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    ids = [1]
    for part in parts:
        ids += (
            [len(PIECES) + WORDS.index(part)] if part in WORDS else [3 + x for x in part.encode()]
        )
    assert sentencepiece.encode(text).tolist() == ids
    assert sentencepiece.decode(ids) == text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "rwkv"}, "rwkv.*tokenizer="),
        ({"pre": "novel"}, "novel.*tokenizer="),
        ({"token_type": [1, 1]}, "token_type.*tokenizer="),
        ({"tokens": [1, 2]}, "tokens.*tokenizer="),
        ({"add_bos_token": True, "bos_token_id": 400}, "bos_token_id"),
    ],
)
def test_a_tokenizer_that_cannot_be_made_can_be_given(saved_llama, model, tmp_path, keys, message):
    metadata, tensors = convert(saved_llama)
    metadata |= convert_tokenizer(saved_llama / "tokenizer.json", pre="gpt-2")
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = write(tmp_path / "a.gguf", metadata, tensors)
    with pytest.raises(ValueError, match=f"a.gguf.*{message}"):
        regard.Model.load(path).encode("The tide")
    for own in (saved_llama, saved_llama / "tokenizer.json"):
        assert regard.Model.load(path, tokenizer=own).encode("The tide") == model.encode("The tide")


def test_a_given_tokenizer_keeps_the_models_template_and_special_tokens(folder, model, tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }} then"
    start = model._tokens.plain.id_to_token(70)
    metadata, tensors = convert(folder)
    metadata |= {"tokenizer.chat_template": template, "tokenizer.ggml.bos_token_id": 70}
    path = write(tmp_path / "a.gguf", metadata, tensors)
    settings = {"chat_template": template, "bos_token": start}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    given = shutil.copy(folder / "tokenizer.json", tmp_path / "other.json")
    for source in (path, folder):
        prompt = (
            regard.Model.load(source, tokenizer=given)._generation("\ntide", max_tokens=1).prompt
        )
        assert model._tokens.plain.decode(list(prompt), False) == f"{start}\ntide then"


def test_a_larger_tokenizer_gets_a_warning(saved_llama):
    with pytest.warns(UserWarning, match="50257 tokens and the model 400"):
        regard.Model.load(saved_llama, tokenizer="openai-community/gpt2").encode("a")


def test_sentencepiece_stops_at_its_usual_token(saved_llama, tmp_path):
    metadata, tensors = convert(saved_llama)
    tensors = {name: np.full_like(x, name[:4] != "blk.") for name, x in tensors.items()}
    tensors["output.weight"] = np.zeros_like(tensors["token_embd.weight"])
    tensors["output.weight"][2] = 1
    for keys, count in (({}, 0), ({"tokenizer.ggml.eos_token_id": 1}, 3)):
        path = write(tmp_path / "a.gguf", metadata | SENTENCEPIECE | keys, tensors)
        assert len(regard.Model.load(path).generate("a", 3, details=True).ids) == count
