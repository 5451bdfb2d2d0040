"""The shape of the source."""

import ast
import graphlib
from collections import Counter

from helpers import ROOT

SOURCE = (".h", ".cpp", ".py")
MODULES = {
    ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in (ROOT / "python/regard").rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def imports(name):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{each.name}" for each in node.names)
            yield from (member if member in MODULES else node.module for member in members)


def test_python_has_no_import_circle():
    graph = {name: set(imports(name)) & set(MODULES) for name in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES) > 50


def test_only_the_adapters_and_one_package_import_torch():
    users = {name for name in MODULES if any(x.split(".")[0] == "torch" for x in imports(name))}
    places = {name.split(".")[1] for name in users}
    assert places == {
        "_torch",
        "torch",
        "transformers",
        "flash_attn",
        "distributed",
        "_kinds",
    }  # The last for annotations.


def test_each_layer_includes_only_those_below_it():
    layers = [
        "base",
        "cpu",
        "attention",
        "cuda",
        "recurrent",
        "cache",
        "layers",
        "model",
        "c",
        "onnx",
    ]
    for path in (ROOT / "src").rglob("*.*"):
        level = layers.index(path.relative_to(ROOT / "src").parts[0])
        for higher in layers[level + 1 :]:
            assert f'#include "{higher}/' not in path.read_text(), path


def test_no_folder_of_source_has_more_than_about_twenty_files():
    for top in ("include", "src", "python", "tests"):
        folders = Counter(x.parent for x in (ROOT / top).rglob("*") if x.suffix in SOURCE)
        assert max(folders.values()) <= 22, folders.most_common(1)
