"""`regard embed`, `generate` and `train`, as a user runs them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import regard
from helpers import TINY, command, python, refusal, script
from regard._model.demo import demo_text

LINES = ["The tide came in.", "Прилив\u2028潮 🌊", '"quoted" \x1b[31m', "long " * 20]
SMALL = ["--layers", "1", "--width", "32", "--heads", "2", "--length", "32", "--vocabulary", "300"]


@pytest.fixture
def story(tmp_path):
    (tmp_path / "story.txt").write_text(demo_text(), "utf-8")
    return tmp_path / "story.txt"


@pytest.mark.parametrize(
    ("name", "encoding", "end"),
    [
        ("a.txt", "utf-8", "\n"),
        ("a.txt", "utf-8-sig", "\r\n\r\n"),
        ("a.txt", "utf-16", "\r\n"),
        ("a.jsonl", "utf-8-sig", "\r\n \r\n"),
        ("a.jsonl", "utf-16", "\n"),
    ],
)
def test_embed_reads_files_as_people_save_them(tmp_path, name, encoding, end):
    lines = LINES
    if name.endswith("jsonl"):
        lines = [json.dumps({"text": line}, ensure_ascii=False) for line in LINES]
    (tmp_path / name).write_bytes(end.join(lines).encode(encoding))
    result = python("-m", "regard", "embed", TINY, tmp_path / name, "-o", tmp_path / "out.npy")
    assert "Embedded 4 texts" in result.stderr
    assert "1 cut to the model's length of 32" in result.stderr
    expected = regard.Model.load(TINY).embed([line.strip() for line in LINES])
    assert np.array_equal(np.load(tmp_path / "out.npy"), expected)


def test_embed_keeps_each_record_in_json_lines(tmp_path):
    (tmp_path / "in").write_text('{"id": 7, "body": "\\u001b tide"}\n')
    printed = command("embed", TINY, tmp_path / "in", "--field", "body", "--prefix", "query: ")
    record = json.loads(printed)
    assert "\x1b" not in printed
    assert np.array_equal(
        np.float32(record.pop("embedding")), regard.Model.load(TINY).embed("query: \x1b tide")
    )
    assert record == {"id": 7, "body": "\x1b tide"}


@pytest.mark.parametrize(
    ("name", "ending", "message"),
    [
        ("a.txt", b"caf\xe9\n", "line 301 of .* is not utf-8 text"),
        ("a.jsonl", b"{broken\n", "line 301 of .* is not JSON"),
        ("a.jsonl", b'{"body": "a"}\n', "line 301 of .* has no text under 'text'"),
    ],
)
def test_a_failed_embed_leaves_the_old_output(tmp_path, name, ending, message):
    (tmp_path / name).write_bytes(b'"fine"\n' * 300 + ending)
    (tmp_path / "out.npy").write_text("old")
    assert re.search(message, refusal("embed", TINY, tmp_path / name, "-o", tmp_path / "out.npy"))
    assert (tmp_path / "out.npy").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


def test_embed_takes_the_same_memory_for_ten_times_the_lines(tmp_path):
    def peak_kb(count):
        (tmp_path / "in").write_text("".join(f"Line {number % 99}\n" for number in range(count)))
        return int(
            script(f"""
                import re, sys
                from regard.cli import _app
                _app(["embed", {TINY!r}, "{tmp_path}/in", "-o", "{tmp_path}/out.jsonl"],
                     standalone_mode=False)
                assert "torch" not in sys.modules
                print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
            """)
        )

    assert peak_kb(50_000) < peak_kb(5_000) + 3_000


def test_generate_goes_on_from_a_saved_context(tmp_path):
    (tmp_path / "text").write_text("The tide\r\nis", "utf-16", newline="")
    sampled = ["--max-tokens", "5", "--temperature", "0.8", "--top-k", "40", "--seed", "3"]
    context = tmp_path / "context"
    command("generate", TINY, "--file", tmp_path / "text", "--save-context", context)
    expected = regard.Model.load(TINY).generate("The tide\nis in", 5, 0.8, top_k=40, seed=3)
    printed = command("generate", TINY, " in", "--context", context, *sampled)
    assert printed.splitlines() == f"{expected}\n".splitlines()


def test_generate_refuses_in_one_line(tmp_path):
    assert "40 tokens, expected at most the model's window of 32" in refusal(
        "generate", TINY, "a" * 40
    )
    assert "no folder" in refusal("generate", tmp_path / "absent", "a")
    assert "absent" in refusal("generate", TINY, "a", "--context", tmp_path / "absent")


def test_a_context_replaces_only_a_context(tmp_path, story):
    weights = shutil.copy(f"{TINY}/model.safetensors", tmp_path)
    model = regard.Model.load(TINY)
    for path in (story, Path(weights)):
        before = path.read_bytes()
        with pytest.raises(ValueError, match="not a saved context"):
            model.generate("a", 0, save_context=path)
        assert path.read_bytes() == before
    context = tmp_path / "context"
    context.touch()
    for text in ("The sea", "The tide"):
        model.generate(text, 0, save_context=context)
    assert regard.KVCache.load(context).metadata["context.text"] == "The tide"


@pytest.mark.parametrize(
    "arguments",
    [
        ["embed", TINY, "-", "-o"],
        ["inspect", TINY, "--file", "-", "--html"],
        ["generate", TINY, "--file", "-", "--save-context"],
    ],
)
def test_an_output_is_never_the_redirected_input(tmp_path, arguments):
    path = tmp_path / "text.jsonl"
    path.write_text("a tide")
    with path.open() as source:
        assert "which is the input" in refusal(*arguments, path, stdin=source)
    assert path.read_text() == "a tide"


def test_sampling_flags_without_a_temperature_get_a_note():
    said = python("-m", "regard", "generate", TINY, "a", "--top-p", "0.5").stderr
    assert "Without a --temperature" in said


@pytest.mark.parametrize(
    "how", [pytest.param(signal.SIGKILL, marks=pytest.mark.slow), signal.SIGINT]
)
def test_a_stopped_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, story, how):
    arguments = ["train", story, *SMALL, "--steps", "400", "--checkpoint-every", "20", "-o"]
    with subprocess.Popen(
        [sys.executable, "-m", "regard", *arguments, tmp_path / "stopped"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert b"held-out loss" in process.stdout.readline()
        process.send_signal(how)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert "step  20/" not in command(*arguments, tmp_path / "stopped", REGARD_NUM_THREADS="1")
    command(*arguments, tmp_path / "unbroken")
    for path in (tmp_path / "unbroken").iterdir():
        assert path.read_bytes() == (tmp_path / "stopped" / path.name).read_bytes()


def test_a_trained_folder_loads_in_transformers(tmp_path, story):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tmp_path / "model"
    first, last = command("train", story, *SMALL, "--steps", "200", "-o", folder).splitlines()[:2]
    assert float(last.split()[4]) < float(first.split()[4]) < np.log(300)
    ours, tokenizer = regard.Model.load(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("The tide, 潮.", return_tensors="pt").input_ids
    assert ids[0].tolist() == ours.encode("The tide, 潮.")
    stock = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.allclose(ours.logits(ids), stock(ids).logits, atol=1e-4)


def test_train_goes_on_from_version_1_and_overwrites_nothing_else(tmp_path, story):
    folder = shutil.copytree(TINY, tmp_path / "model")
    assert "step 31/31" in command("train", story, "-o", folder, "--steps", "31")
    assert "--width is 8" in refusal("train", story, "-o", folder, "--width", "8")
    assert "expected a folder" in refusal("train", story, "-o", story)
    story.write_text("Another text, long enough to train on.")
    assert "another text" in refusal("train", story, "-o", folder)
    (folder / "checkpoint.safetensors").unlink()
    assert "choose another --output" in refusal("train", story, "-o", folder)


def test_train_starts_afresh_after_a_run_that_took_no_step(tmp_path, story):
    arguments = ["train", story, *SMALL, "--steps", "30", "-o", tmp_path / "model"]
    assert python("-m", "regard", *arguments, "--learning-rate", "1e9").returncode == 1
    assert (tmp_path / "model" / "checkpoint.safetensors").exists()
    assert "step 30/30" in command(*arguments, "--learning-rate", "0.01")


def test_a_finished_run_mends_its_folder_and_keeps_later_changes(tmp_path, story):
    folder = tmp_path / "model"
    arguments = ["train", story, *SMALL, "--steps", "3", "-o", folder]
    command(*arguments)
    weights = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_text("from before the checkpoint")
    os.utime(folder / "model.safetensors", (0, 0))
    (folder / "tokenizer_config.json").write_text("{}")
    command(*arguments)
    assert (folder / "model.safetensors").read_bytes() == weights
    assert (folder / "tokenizer_config.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a", "embedding": 1}', 'has the key "embedding"'),
        ('{"text": "a", "size": 1e999}', "too large"),
        ('{"text": ""}', "has no tokens"),
    ],
)
def test_embed_names_the_line_that_it_cannot_keep(tmp_path, line, message):
    (tmp_path / "in.jsonl").write_text(f'"a"\n\n{line}\n')
    said = refusal("embed", TINY, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    assert message in said
    assert "line 3" in said


def test_a_batch_that_does_not_fit_names_its_flag(tmp_path, story):
    capped = ["sh", "-c", 'ulimit -v 4000000 && exec "$@"', "sh", sys.executable, "-m", "regard"]
    arguments = ["train", story, "--batch", "65536", "-o", tmp_path / "model"]
    result = subprocess.run(capped + arguments, capture_output=True, text=True, check=False)
    assert "does not fit in memory: lower --batch" in result.stderr.splitlines()[-1]


def test_the_version():
    assert command("--version") == f"regard {regard.__version__}\n"
