"""Chat templates, and what is put in them."""

from datetime import datetime

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import regard
from helpers import change
from regard._model.chat import render_chat

CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Aß <b>"}}}
MESSAGES = [
    {"role": "user", "content": "When is\nhigh water?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "noon"},
]
BUSY = """
{%- macro show(m, wide=false) %}{{ m.role | upper | center(9) }}{{ caller() }}{% endmacro %}
{%- set ns = namespace(all="", seen=[]) %}
{%- for m in messages[::-1] if m.role in ("user", "assistant", "tool") %}
  {%- call show(m) %}{{ loop.index0 * 2 }}/{{ loop.length ** 2 % 5 }}{% endcall %}
  {%- if m.content is none %}
  {{- m.tool_calls | map(attribute="function") | list | tojson(indent=2) }}
  {%- continue %}{% endif %}
  {%- set a, b = m.content.split(" ")[0], m.content.replace("high", "low") | indent(2) %}
  {%- set ns.all = ns.all ~ a + "%s=%03d" % (b, loop.index) + "{} {:>4}".format(a, 1.5 * 2) %}
  {%- set ns.seen = ns.seen + [{"role": m.role}] %}
  {%- filter trim | replace("o", "0") %} {{ ", ".join(m.keys()) }} {% endfilter %}
{%- endfor %}
{%- set tail | upper %}{{ ns.seen | map(attribute="role") | join("-") }}{% endset %}
{{- ns.all }}{{ tail }}{{ "=" * 3 }}{{ bos_token }}{% if add_generation_prompt %}>{% endif %}
"""


def render(template, messages=MESSAGES):
    return render_chat(template, messages, {"bos_token": "<s>"}, datetime.now())


@pytest.fixture
def chatty(folder):
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    )
    return regard.Model.load(folder)


def prompt_of(model, *arguments, **options):
    return model.decode(model._generation(*arguments, max_tokens=1, **options).prompt)


@pytest.mark.parametrize("template", [BUSY, "{% generation %}a{% endgeneration %}"])
def test_a_template_renders_as_in_transformers(template):
    theirs = render_jinja_template(
        [MESSAGES], chat_template=template, add_generation_prompt=True, bos_token="<s>"
    )
    assert render(template) == theirs[0][0] != ""


def test_the_limits_grow_with_the_conversation():
    long = [{"role": "user", "content": "a high b " * 1_000_000}]
    assert len(render(BUSY, long)) > 8_000_000
    assert render(BUSY, MESSAGES * 100).count("TOOL") == 200


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) if 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
        "{{ f(60) }}",
        '{{ "a b " * 10000000 }}',
        "{{ [0] * 10**11 }}",
        "{{ 9 ** (9 ** 9) }}",
        '{{ "a" | center(10**11) }}',
        '{{ "a".ljust(10**11) }}',
        '{{ "%99999999999d" % 1 }}',
        '{{ "{:>99999999999}".format(1) }}',
        '{{ "{:>{}}".format(1, 10**11) }}',
        '{% set s = "a" * 999999 %}{{ s.replace("a", s) }}',
        '{% set s = "a" * 999999 %}{{ range(99999) | map("string") | join(s) }}',
        '{% set s = "a" * 999999 %}{% set t %}'
        "{% for _ in range(99999) %}{{ s }}{% endfor %}{% endset %}",
        '{% set n = namespace(s="a") %}{% for _ in range(99) %}'
        "{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s=1) %}{% for _ in range(99) %}"
        "{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
    ],
)
def test_a_template_that_would_run_away_is_refused(template):
    with pytest.raises(ValueError, match=r"chat template fails: it (makes|runs for) more than"):
        render(template)


def test_only_a_message_with_tool_calls_may_lack_content(chatty):
    assert prompt_of(chatty, MESSAGES).endswith("<None><noon>")
    with pytest.raises(TypeError, match="content is None"):
        chatty.generate([{"role": "user", "content": None}])


def test_a_template_of_the_wrong_type_names_its_file(folder):
    change(folder / "tokenizer_config.json", chat_template=["x"])
    with pytest.raises(ValueError, match=r"tokenizer_config\.json.*chat_template"):
        regard.Model.load(folder).generate("a")


def test_a_document_and_a_question_stay_apart(chatty, tmp_path):
    assert prompt_of(chatty, "2 people", document="in 4417") == "<in 4417\n\n2 people>"
    assert prompt_of(chatty, "2 people", document="in 4417\n") == "<in 4417\n2 people>"
    assert prompt_of(chatty, "de", document="The ti", chat=False) == "The tide"
    chatty.generate("in 4417", 0, save_context=tmp_path / "context")
    assert prompt_of(chatty, "2 people", context=tmp_path / "context") == "<in 4417\n\n2 people>"


def test_saving_a_continued_chat_says_that_it_keeps_no_turns(chatty, tmp_path):
    chatty.generate("Who?", 2, save_context=tmp_path / "context")
    with pytest.warns(UserWarning, match="without the reply.*list of messages"):
        chatty.generate("Why?", 2, context=tmp_path / "context", save_context=tmp_path / "context")
