import re

import pytest

from helpers import ROOT

EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
}


def test_there_are_examples():
    assert {"README.md-0", "python.md-0", "training.md-0"} <= set(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, monkeypatch):
    lone_rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for variable, value in lone_rank.items():
        monkeypatch.setenv(variable, value)
    exec(EXAMPLES[name], {})
