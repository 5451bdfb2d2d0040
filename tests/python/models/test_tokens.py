"""Tokenizers against Transformers', and texts of any length."""

import functools
import shutil

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer

from helpers import TINY, change, script
from regard._model import long_text
from regard._model.demo import demo_text
from regard._model.tokens import Detokenizer, Tokens

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"
XLMR = "FacebookAI/xlm-roberta-base"
TEXTS = ["café Tide 123", "a</s>b <s> c", " 潮海 , isn't it ?", "x<new>y [MASK] <|endoftext|>  z\n"]
NEW = {"content": "<new>", "special": True, "normalized": False}


@functools.cache
def llama2():
    """As that model's file is: no splitting into words, and a token for each byte."""
    learner = tokenizers.Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True))
    learner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, show_progress=False)
    learner.train_from_iterator([demo_text()], trainer)
    tokenizer = tokenizers.Tokenizer(learner.model)
    tokenizer.add_special_tokens(special[:3])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer


def save(name, folder, **changes):
    if name == "llama2":
        llama2().save(str(folder / "tokenizer.json"))
        change(folder / "config.json", model_type="llama")
        changes = {"tokenizer_class": "LlamaTokenizer"} | changes
    else:
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download(name, file), folder / file)
    change(folder / "tokenizer_config.json", **changes)
    return Tokens(folder)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (MINILM, {"strip_accents": False}),
        (MINILM, {"do_lower_case": False, "tokenize_chinese_chars": False}),
        (MINILM, {"split_special_tokens": True, "clean_up_tokenization_spaces": True}),
        (MINILM, {"added_tokens_decoder": {"30522": NEW}}),
        (GPT2, {"add_prefix_space": True, "additional_special_tokens": ["<new>"]}),
        (GPT2, {"image_token": "<new>", "add_bos_token": True}),
        (MINILM, {"tokenizer_class": "DistilBertTokenizer", "do_lower_case": False}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"add_prefix_space": True}),
        (XLMR, {"add_prefix_space": False}),
        ("llama2", {"legacy": False}),
        ("llama2", {"legacy": True}),
        ("llama2", {"add_prefix_space": False}),
    ],
)
def test_a_tokenizer_follows_its_settings(tmp_path, name, changes):
    ours, theirs = save(name, tmp_path, **changes), AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        ids = theirs(text).input_ids
        assert list(ours.encode(text)) == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.special == theirs.special_tokens_map


def test_known_values(tmp_path):
    assert list(save(MINILM, tmp_path, strip_accents=False).encode("café")) == [101, 100, 102]
    for path in tmp_path.iterdir():
        path.unlink()
    tokens = save("llama2", tmp_path, legacy=False)
    assert tokens.plain.encode("a</s>b").tokens == ["▁a", "</s>", "b"]
    assert tokens.special["bos_token"] == "<s>"


def test_a_stray_byte_is_one_mark(tmp_path):
    tokens = save("llama2", tmp_path)
    sea, stray = tokens.encode("海"), llama2().token_to_id("<0xE6>")

    def text(before, ids):
        detokenizer = Detokenizer(tokens, before)
        return "".join(map(detokenizer.add, ids)) + detokenizer.rest()

    assert text(sea, [stray]) == "\ufffd"
    assert text(sea, [*sea[1:], stray, *tokens.encode("a")]) == "海\ufffd a"
    assert text(tokens.encode("海" * 50), sea[1:]) == "海"


@pytest.mark.parametrize(
    "name", [MINILM, GPT2, pytest.param(XLMR, marks=pytest.mark.slow), "llama2"]
)
def test_pieces_of_a_text_give_the_tokens_of_the_whole(tmp_path, monkeypatch, name):
    tokenizer = save(name, tmp_path).plain
    monkeypatch.setattr(long_text, "_PIECE", 1500)
    parts = st.sampled_from([demo_text()[:700], "a", "12", " ", "\n\n", "海潮", "🌊", "é.", "</s>"])

    @settings(max_examples=25)
    @given(st.lists(st.tuples(parts, st.integers(1, 3000)), min_size=2, max_size=6))
    def check(runs):
        text = "".join((part * count)[:4000] for part, count in runs) + demo_text()
        whole = tokenizer.encode(text, add_special_tokens=False).ids
        assert [x for piece in long_text.in_pieces(tokenizer, text) for x in piece] == whole
        start = long_text.enough_of(tokenizer, text, 50)
        assert tokenizer.encode(start, add_special_tokens=False).ids[:50] == whole[:50]
        end = long_text.enough_of(tokenizer, demo_text() + text[:9000], 50, from_end=True)
        expected = tokenizer.encode(demo_text() + text[:9000], add_special_tokens=False).ids
        assert tokenizer.encode(end, add_special_tokens=False).ids[-50:] == expected[-50:]

    check()
    assert len(list(long_text.in_pieces(tokenizer, demo_text() * 3))) > 5


def test_only_what_is_needed_of_a_huge_text_is_tokenized():
    code = f"""
        import regard
        model, text = regard.Model.load({TINY!r}), "The tide came in. " * 2_000_000
        assert (model.embed(text) == model.embed(text[:1000])).all()
        for call in (model.generate, lambda text: regard.inspect(model, text)):
            try:
                call(text)
            except ValueError as error:
                assert "window of 32" in str(error)
            else:
                raise SystemExit("it was not refused")
        regard.inspect(model, text, max_tokens=8)
        model.stream(text[:2_000_000], window=32)
        print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024)
    """
    assert int(script(code)) < 250
