"""Imports go one way, those inside functions and those for type checkers included."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import towline

ROOT = Path(__file__).parent.parent
LAYERS = {  # from the top down
    "runtime/fusion": "towline.fusion",
    "runtime/graph": "towline.graph",
    "runtime/kernels": "towline.kernels",
    "runtime": "towline",
    "executors": "towline.executors",
    "guards": "towline.guards",
}
FACADE = ROOT / "runtime/__init__.py"


def depth(module):
    inside = [name for name in LAYERS.values() if f"{module}.".startswith(f"{name}.")]
    return list(LAYERS.values()).index(max(inside, key=len)) if inside else len(LAYERS)


def imported(node, package):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = resolve_name("." * node.level + (node.module or ""), package)
        return [f"{base}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
        ("import_module", "import__")
    ):
        return [arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant)]
    return []


def upward(source, package):
    """The facade counts as the top, since it leads everywhere."""
    facade = {"towline", *(f"towline.{name}" for name in [*towline.__all__, "*"])}
    return [
        f"{node.lineno}: {name}"
        for node in ast.walk(ast.parse(source))
        for name in imported(node, package)
        if name in facade or depth(name) < depth(package)
    ]


@pytest.mark.parametrize("folder", ["runtime", "executors", "guards"])
def test_no_module_imports_from_above(folder):
    paths = sorted(set((ROOT / folder).rglob("*.py")) - {FACADE})
    assert paths
    found = []
    for path in paths:
        package = ".".join([LAYERS[folder], *path.relative_to(ROOT / folder).parent.parts])
        found += [f"{path.relative_to(ROOT)}:{hit}" for hit in upward(path.read_text(), package)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("package", "source"),
    [
        ("towline.guards", "def f():\n    from towline.executors.here import here"),
        ("towline.guards", "from ..executors import here"),
        ("towline.executors.process", "from towline import service"),
        ("towline.executors", "importlib.import_module('towline.service')"),
        ("towline", "from towline import kernels"),
        ("towline", "from towline import fuse"),
        ("towline.kernels", "import towline.graph.nodes"),
        ("towline.graph", "from towline.fusion import fuse"),
    ],
)
def test_the_check_sees_each_kind_of_upward_import(package, source):
    assert len(upward(source, package)) == 1
