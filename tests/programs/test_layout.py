"""The rules of docs/architecture.md for the Python package's imports."""

import ast
import graphlib
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "engine/python/brigade"
TREES = {
    ".".join(["brigade", *path.relative_to(PACKAGE).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imported(tree):
    """Dotted names, also those that are imported late or only for annotations."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_import_goes_in_a_circle():
    def module_of(name):
        return name if name in TREES or name.count(".") < 2 else name.rpartition(".")[0]

    graph = {name: set(map(module_of, imported(tree))) for name, tree in TREES.items()}
    assert "brigade._ddp.tracker" in graph["brigade._ddp.wrapper"]
    graphlib.TopologicalSorter(graph).prepare()  # which raises, and shows the circle


def test_only_one_module_names_what_is_private_to_torch():
    def is_private(name):
        return re.match(r"(torch|dist|nn)(\.\w+)*\._(?!\w+__\b)", name)

    def names(tree):
        yield from imported(tree)
        yield from (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))

    assert [module for module, tree in TREES.items() if any(map(is_private, names(tree)))] == [
        "brigade._torch"
    ]
