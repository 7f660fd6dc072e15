"""The rules of docs/architecture.md for Python's imports and C++'s includes."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "engine/python/brigade"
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


# From the lowest up. "brigade" stands for the public headers, as in <brigade/types.h>.
LAYERS = ["brigade", "kernels", "core", "trace", "device", "transport", "bucket", "monitor"]
LAYERS += ["optimizer", "torch"]


def includes():
    """Each C++ file's name, as an include would give it, with each header that it includes."""
    for path in [*(ROOT / "engine").rglob("*"), *(ROOT / "kernels").rglob("*")]:
        if path.suffix in (".h", ".cpp", ".cu", ".cuh"):
            name = re.sub("^engine/(include/)?", "", path.relative_to(ROOT).as_posix())
            for header in re.findall(r"^\s*#\s*include\s*([<\"].*?)[>\"]", path.read_text(), re.M):
                yield name, header


def test_includes_point_to_the_same_layer_or_a_lower_one():
    def points_up(name, header):
        own, other = name.partition("/")[0], header[1:].partition("/")[0]
        if other not in LAYERS:  # a library's, unless it is a relative path that hides its layer
            return header.startswith('"')
        return LAYERS.index(other) > LAYERS.index(own)

    assert ("bucket/round.cpp", '"bucket/round.h') in includes()
    assert [include for include in includes() if points_up(*include)] == []


@pytest.mark.parametrize(
    ("headers", "folders"),
    [
        ("<(torch|ATen|c10|pybind11)/|<Python", "^torch/"),
        ("<(cuda|nccl|cub/)", "/(cuda|nccl)/"),
    ],
)
def test_a_librarys_headers_are_included_only_in_its_own_folders(headers, folders):
    names = {name for name, header in includes() if re.match(headers, header)}
    assert names
    assert [name for name in names if not re.search(folders, name)] == []
