"""What `regard embed` finds in a file."""

import csv
import io
import json

import numpy as np
import pytest

import regard
from helpers import TINY, command, python, refusal
from regard._text_files import open_text, read_text
from regard.cli._records import Records

TEXTS = ['A "tide", at last;\n\nand more', "Прилив\t潮", "plain"]
ROWS = [["id", "Body"], *([str(at), text] for at, text in enumerate(TEXTS))]


def table(rows=ROWS, separator=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


@pytest.fixture
def texts_in(tmp_path):
    def read(name, content, field=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_text(path, "utf-8") as file:
            records = Records(file, path.suffix.lower(), field).all
            return [record.text for record in records if record.text is not None]

    return read


FORMS = {
    "a.csv": table(),
    "semicolons.CSV": table(separator=";"),
    "a.tsv": table(separator="\t"),
    "no-suffix": table(quoting=csv.QUOTE_ALL),
    "excel.csv": "sep=;\n" + table(separator=";"),
    "title.csv": "Tides of 2026\n\n" + table(),
    "padded-title.csv": table([["Tides", ""], ["", ""], *ROWS, ["", ""]]),
    "utf-16.txt": table(separator="\t").replace("\n", "\r\n").encode("utf-16"),
    "a.json": json.dumps([{"id": 1, "body": text} for text in TEXTS], indent=2),
    "strings": json.dumps(TEXTS),
    "lines": "\n".join(map(json.dumps, TEXTS)),
    "one-column.csv": table([row[1:] for row in ROWS]),
    "quoted-one-column.csv": table([row[1:] for row in ROWS], quoting=csv.QUOTE_ALL),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_record_is_one_text(texts_in, name):
    assert texts_in(name, FORMS[name], "body") == TEXTS


@pytest.mark.parametrize("name", [x for x in FORMS if x.lower().endswith("sv") and "one" not in x])
@pytest.mark.parametrize("field", [None, "absent"])
def test_several_columns_are_listed(texts_in, name, field):
    with pytest.raises(
        ValueError, match=r"has the columns 'id', 'Body'( on line \d)?: name one .* --field"
    ):
        texts_in(name, FORMS[name], field)


@pytest.mark.parametrize(
    ("content", "field", "expected"),
    [
        ("Reviews,,\n,,\nid,reviews,stars\n1,good,5\n2,bad,1\n", "reviews", ["good", "bad"]),
        ("Description\nid,Description\n1,a\n2,b\n", "description", ["a", "b"]),
        ("review\nGood, but slow\nBad, and loud\n", "review", ["Good, but slow", "Bad, and loud"]),
        (",review\n0,a\n1,b\n", None, ["a", "b"]),
        (
            'id\ttext\n1\t"Open\n2\tb\n3\t6\' 2"\n4\t"Hi" she',
            "text",
            ['"Open', "b", "6' 2\"", '"Hi" she'],
        ),
    ],
)
def test_tables_that_could_be_read_in_two_ways(texts_in, content, field, expected):
    assert texts_in("a.csv", content, field) == expected


def test_a_cell_is_not_taken_for_the_header(texts_in):
    with pytest.warns(UserWarning, match="'word' is taken as its header"):
        assert texts_in("a.csv", "word\ncat\ntext\nfish\n") == ["cat", "text", "fish"]
    with pytest.raises(ValueError, match="has the columns 'id', 'kind'"):
        texts_in("a.csv", "id,kind\n1,image\n2,text\n3,video\n", "text")
    with pytest.raises(ValueError, match="has the columns 'id', 'body'"):
        texts_in("a.csv", 'id,body\n1,"one\n\ntext\nthree"\n2,b\n')


def test_an_output_replaces_no_data_set(tmp_path):
    (tmp_path / "in").write_text("a" * 5000)
    arguments = ["embed", TINY, tmp_path / "in", "-o", tmp_path / "out.jsonl"]
    (tmp_path / "out.jsonl").write_text('{"text": "precious"}\n')
    assert "is not an earlier output" in refusal(*arguments)
    (tmp_path / "out.jsonl").write_text("")
    assert command(*arguments) == command(*arguments)


def test_one_column_needs_no_field(texts_in):
    assert texts_in("a.csv", "Text\nsalt, water\nmist, fog\n") == ["salt, water", "mist, fog"]
    with pytest.warns(UserWarning, match="'salt' is taken as its header"):
        assert texts_in("a.csv", "salt\nmist\n") == ["mist"]
    with pytest.warns(UserWarning, match="'text' is taken as its header"):
        assert texts_in("piped", '"text"\n"mist"\n', "text") == ["mist"]
    with pytest.raises(ValueError, match="has the columns 'id', 'text'"):
        texts_in("a.csv", "id,text\n1,salt\n")


@pytest.mark.parametrize(
    "content", ['{"text": "a"}\n', '[\n"a"]', "id,text\n1,a\n", "id|a b\n", "id, text\n"]
)
def test_records_that_are_read_as_lines_get_a_warning(texts_in, content):
    with pytest.warns(UserWarning, match="--field"):
        assert texts_in("piped", content) == content.splitlines()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '"a"\n{"text": null}', "line 2 of .* has null under 'text'"),
        ("a.json", '["a", {"body": "b"}]', "item 2 of .* no text under 'text'.* It has 'body'"),
        ("a.json", '[\n"a",\n]', "line 3 of .* is not JSON"),
        ("a.jsonl", '"a"\n"b\0"\n', "line 2 of .* has a NUL"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4 of .* 3 cells"),
        ("a.csv", 'id,text\n\n1,"a\n2,b\n', "line 3 of .* is not a row"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(texts_in, name, content, message):
    with pytest.raises(ValueError, match=message):
        texts_in(name, content, "text")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["", "一 tide\n"])
def test_a_mark_goes_before_the_given_encoding(tmp_path, encoding, text):
    (tmp_path / "a").write_bytes(f"\ufeff{text}".encode(encoding) * 2)
    assert read_text(tmp_path / "a", "cp1252") == text * 2
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a", encoding) == text


def test_the_command_keeps_a_row_and_names_what_it_cut_or_skipped(tmp_path):
    (tmp_path / "in.csv").write_text(table([*ROWS[:2], ["9", ""], ["7", "long " * 20]]))
    result = python("-m", "regard", "embed", TINY, tmp_path / "in.csv", "--field", "body")
    first, _ = map(json.loads, result.stdout.splitlines())
    assert np.array_equal(
        np.float32(first.pop("embedding")), regard.Model.load(TINY).embed(TEXTS[0])
    )
    assert first == {"id": "0", "Body": TEXTS[0]}
    assert "1 cut to the model's length of 32 tokens: line 6." in result.stderr
    assert "Skipped 1 blank line: line 5." in result.stderr


def test_an_empty_input_replaces_nothing(tmp_path):
    (tmp_path / "in").write_text("\n")
    arguments = ["embed", TINY, tmp_path / "in", "-o", tmp_path / "out.npy"]
    assert python("-m", "regard", *arguments).returncode == 0
    assert np.load(tmp_path / "out.npy").shape[0] == 0
    (tmp_path / "out.npy").write_text("old")
    assert "has no text" in refusal(*arguments)
    assert (tmp_path / "out.npy").read_text() == "old"
