"""The engine from Python and from the terminal."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

import regard
from helpers import DATA, TINY, change, command
from regard._model.controls import Controls
from regard._model.conversation import Conversation
from regard._model.demo import demo_text
from regard._model.spellings import BREAK, Spellings
from regard._serve.batcher import Batcher, Text
from regard._serve.metrics import Metrics, ModelMetrics
from regard._serve.tools import CallFinder

PROMPTS = [demo_text()[:length] for length in (1, 300, 40, 900, 301, 300)]
SCHEMA = {"type": "array", "items": {"enum": ["ebb", "flood"]}, "minItems": 2, "maxItems": 4}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.0, "seed": 3, "stop": "e", "cache_dtype": "int8"},
        {"json_schema": SCHEMA},
    ],
)
def test_generate_many_gives_what_generate_does(chat_model, options):
    options = options | {"details": True, "logprobs": 1}
    expected = [chat_model.generate(x, 70, **options) for x in PROMPTS]
    assert chat_model.generate_many(iter(PROMPTS), 70, **options) == expected
    assert chat_model.generate_many(PROMPTS, 70, cache_bytes=200_000, **options) == expected
    if "json_schema" in options:
        assert all(set(json.loads(x.text)) <= {"ebb", "flood"} for x in expected)
    assert chat_model.generate_many([]) == []


def test_without_invariance_only_the_last_bits_differ(chat_model):
    options = {"details": True, "logprobs": 0, "cache_dtype": "float32"}
    usual = chat_model.generate(PROMPTS[0], 20, **options)
    faster = chat_model.generate(PROMPTS[0], 20, invariant=False, **options)
    assert faster.ids == usual.ids
    assert faster.logprobs != usual.logprobs
    assert chat_model.generate_many(PROMPTS[:1], 20, invariant=False, **options) == [faster]


def test_drafts_are_taken_and_change_nothing():
    model = regard.Model.load(TINY)
    for window in (None, 16):
        options = {"max_tokens": 100, "window": window, "logprobs": 0, "logit_bias": {70: 50}}
        drafting, plain = (model._generation("The", drafts=x, **options) for x in (True, False))
        assert drafting.complete() == plain.complete()
        assert drafting._engine.scheduler.status().drafts_accepted > 0


@given(st.integers(0, 50), st.integers(1, 9))
def test_a_stop_string_cuts_the_text_wherever_it_lies(chat_model, first, length):
    whole = chat_model.generate("a", 60)
    stop = whole[first : first + length]
    assert "".join(chat_model.stream("a", 60, stop=[stop, "\0\0\0"])) == whole.partition(stop)[0]
    assert chat_model.generate("a", 60, stop=stop + "\0\0\0") == whole


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate_many("one"), "a list of prompts"),
        (lambda m: m.generate_many(["a", 3]), "in prompt 1"),
        (lambda m: m.generate_many(["a", "\1" * 3000]), "window of 2048, in prompt 1"),
        (lambda m: m.generate_many(["a"], window=64), "'window'"),
        (lambda m: m.generate_many(["a"], min_p=2), r"min_p is 2, expected 0 to 1$"),
        (lambda m: m.generate("a", logprobs=1), "details=True"),
        (lambda m: m.generate("a", stop=[""]), "stop string is empty"),
        (lambda m: m.generate("a", logit_bias={"a": 1}), "key of logit_bias"),
        (lambda m: m.generate("a", json_schema="{}"), "expected a dict"),
        (lambda m: m.generate("a", json_schema={"type": "tide"}), "cannot be followed"),
    ],
)
def test_bad_calls_name_their_cause(chat_model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(chat_model)


@given(
    st.lists(st.sampled_from(["<s>", "<s", "s>", "<", " a", "</s>", BREAK, *BREAK])).map("".join)
)
def test_an_escaped_text_has_the_tokens_of_plain_text(text):
    alphabet = ["▁", *"<>/sa", *BREAK]
    tokenizer = Tokenizer(models.BPE({x: at for at, x in enumerate(alphabet)}, []))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace()
    plain = tokenizer.encode(text).ids
    tokenizer.add_special_tokens(["<s>", AddedToken("</s>", normalized=True)])
    spellings = Spellings(tokenizer)
    escaped = spellings.escape([{"content": text}])[0]["content"]
    assert spellings.tokenizer.encode(f"<s>{escaped}</s>").ids == [8, *plain, 9]


CALL = '{"name": "tide", "arguments": {"at": "</tool_call>"}}'


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}", "Let me look.", 2),
        (" " + CALL.replace("arguments", "parameters"), "", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (CALL.replace("tide", "moon"), None, 0),
        (CALL[:-1], None, 0),
        (f"It is {CALL} <tool ", None, 0),
        ("[]", None, 0),
    ],
)
@pytest.mark.parametrize("size", [1, 7, 999])
def test_tool_calls_are_found_however_the_text_comes(text, content, calls, size):
    finder = CallFinder(["tide"])
    passed = "".join(finder.add(text[at : at + size]) for at in range(0, len(text), size))
    rest, found = finder.finish()
    assert passed + rest == (text if content is None else content)
    assert [json.loads(x["function"]["arguments"]) for x in found] == [
        {"at": "</tool_call>"}
    ] * calls


def test_waiting_requests_share_a_batch_and_one_that_left_is_not_run():
    batches = []

    def run(texts):
        batches.append([text.ids[0] for text in texts])
        return [[text.ids[0]] for text in texts]

    async def ask():
        batcher = Batcher(run, ModelMetrics(Metrics(), ""))
        tasks = [asyncio.create_task(batcher.rows([Text([at], [])])) for at in range(4)]
        await asyncio.sleep(0)
        tasks.pop(1).cancel()
        return [rows.item() for rows in await asyncio.gather(*tasks)]

    assert [asyncio.run(ask())] == batches == [[0, 2, 3]]


def talk(*arguments, said):
    words = [sys.executable, "-m", "regard", "chat", *map(str, arguments), "--max-tokens", "9"]
    return subprocess.run(words, input=said.encode(), capture_output=True, timeout=600, check=False)


def replies(model, system, *said):
    messages = [{"role": "system", "content": system}]
    for each in said:
        messages.append({"role": "user", "content": each})
        messages.append({"role": "assistant", "content": model.generate(messages, 9)})
    return [each["content"] for each in messages[2::2]]


def test_a_chat_is_saved_and_resumed(folders, chat_model, tmp_path):
    expected = replies(chat_model, "Be brief.", "Ebb", "and\nflood", "Neap")
    path = tmp_path / "talk"
    said = f"\ufeffEbb\r\n\nand\\\nflood\n/save {path}\n/exit\nUnread"
    first = talk(folders / "chat", "--system", "Be brief.", said=said)
    second = talk(folders / "chat", "--conversation", path, said="Neap")
    assert (first.stdout + second.stdout).decode() == "".join(f"{x}\n" for x in expected)
    assert len(json.loads(regard.KVCache.load(path).metadata["conversation.messages"])) == 6
    path.write_text("notes")
    assert (
        b"is not a saved conversation"
        in talk(folders / "chat", "--conversation", path, said="a").stderr
    )
    assert path.read_text() == "notes"


def test_a_conversation_keeps_its_cache_and_outlasts_its_window_and_its_model(
    folders, chat_model, tmp_path
):
    own = Conversation(chat_model, Controls(max_tokens=9))
    list(own.answer("\1" * 700))
    broken_off = own.answer("\2" * 700)
    assert (piece := next(broken_off))
    broken_off.close()
    assert own.messages[-1]["content"].startswith(piece)
    assert own.skipped > 700
    with pytest.raises(ValueError, match="longer than the model's window"):
        list(own.answer("\3" * 2100))
    with pytest.warns(UserWarning, match="no longer sees turns 1 to 2"):
        assert "".join(own.answer("\3" * 700)) == chat_model.generate("\3" * 700, 9)
    own.save(tmp_path / "talk")
    other = Conversation(
        regard.Model.load(folders / "chat", quantize="int8"), Controls(max_tokens=9)
    )
    with pytest.warns(UserWarning, match="another model"):
        other.load(tmp_path / "talk")
    assert other.messages == own.messages
    assert len(own.messages) == 6


def test_a_conversation_of_version_1_opens(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    change(folder / "tokenizer_config.json", chat_template="{{ messages | join(' ', 'content') }}")
    model = regard.Model.load(folder)
    own = Conversation(model, Controls(max_tokens=3))
    own.load(DATA / "conversation-v1.safetensors")
    before = [{"role": "system", "content": "A"}, *own.messages]
    assert before[1] == {"role": "user", "content": "tide"}
    assert "".join(own.answer("is")) == model.generate(
        [*before, {"role": "user", "content": "is"}], 3
    )
    assert own.skipped >= len(model.encode("A tide"))


def test_the_command_takes_the_controls(folders, chat_model, tmp_path):
    (tmp_path / "schema").write_text(json.dumps(SCHEMA), "utf-16")
    flags = ["--json-schema", str(tmp_path / "schema"), "--stop", ",", "--repetition-penalty", "2"]
    expected = chat_model.generate("a", json_schema=SCHEMA, stop=",", repetition_penalty=2)
    assert command("generate", str(folders / "chat"), "a", *flags) == f"{expected}\n"
    assert expected in ('["ebb"', '["flood"')
