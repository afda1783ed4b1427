"""The shape of the source: imports go one way, and no module uses another's private names."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import towline

ROOT = Path(__file__).parent.parent
FOLDERS = {"runtime": "towline", "executors": "towline.executors", "guards": "towline.guards"}
LAYERS = [  # from the top down; a module belongs to the longest name that it starts with
    "towline.asgi",
    "towline.fusion",
    "towline.graph",
    "towline.kernels",
    "towline.joblib",
    "towline.launching",
    "towline.serving",
    "towline.streams",
    "towline.parallel",
    "towline",
    "towline.executors.dask",
    "towline.executors.process",
    "towline.executors.remote",
    "towline.executors.cuda",
    "towline.executors.generators",
    "towline.executors",
    "towline.executors.core",
    "towline.executors.loops",
    "towline.guards",
    "towline.guards.registry",
    "towline.guards.profiler",
    "towline.guards.integrations",
    "towline.guards.settings",
    "towline.guards.cuda",
    "towline.guards.tasklocal",
    "towline.guards.context",
    "towline.guards.locks",
    "towline.guards.errors",
]


class Module:
    def __init__(self, name, source, is_package=False):
        self.name = name
        self.package = name if is_package else name.rpartition(".")[0]
        self.nodes = list(ast.walk(ast.parse(source)))


def load():
    for folder, package in FOLDERS.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            name = ".".join([package, *parts]).removesuffix(".__init__")
            yield Module(name, path.read_text(encoding="utf-8"), path.stem == "__init__")


MODULES = list(load())


def imports(module, known):
    """The towline modules that `module` imports, in functions and for type checkers too."""
    for node in module.nodes:
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.package)
            names = [f"{base}.{alias.name}" for alias in node.names]
            names = [name if name in known else base for name in names]
        yield from (name for name in names if name in known and name != module.name)


def import_graph(modules):
    known = {module.name for module in modules}
    return {module.name: set(imports(module, known)) for module in modules}


def layer(name):
    return LAYERS.index(max((top for top in LAYERS if f"{name}.".startswith(f"{top}.")), key=len))


def upward_imports(modules):
    """The facade, `towline` itself, leads everywhere, so no other module may import it."""
    return [
        f"{name} imports {other}"
        for name, others in import_graph(modules).items()
        for other in others
        if name != "towline" and (other == "towline" or layer(other) < layer(name))
    ]


def cycle(modules):
    try:
        graphlib.TopologicalSorter(import_graph(modules)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def modules_named_in_strings(modules):
    known = {module.name for module in modules} - {"towline", "towline.joblib"}
    return [
        f"{module.name}:{node.lineno} names {node.value}"
        for module in modules
        for node in module.nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if node.value.rstrip(".") in known
    ]


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def defined(nodes):
    """The private names that this code defines: functions, classes, variables and attributes."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if is_self(node.value) else ""


def private_uses(modules):
    own = {module: set(filter(is_private, defined(module.nodes))) for module in modules}
    ours = set().union(*own.values()) - {"_asyncio_future_blocking"}  # asyncio's own protocol
    classes = [(m, node) for m in modules for node in m.nodes if isinstance(node, ast.ClassDef)]
    found = []
    for module in modules:
        for node in module.nodes:
            names = [node.attr] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.ImportFrom):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
                names = [getattr(arg, "value", None) for arg in node.args[1:2]]
            foreign = [name for name in names if name in ours and name not in own[module]]
            found += [f"{module.name}:{node.lineno} uses {name}" for name in foreign]
    for module, child in classes:  # overriding is a use too
        bases = {ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in child.bases}
        for other, base in classes:
            if other is not module and base.name in bases:
                shared = set(defined(ast.walk(base))) & set(defined(ast.walk(child)))
                names = sorted(filter(is_private, shared))
                found += [f"{module.name}.{child.name} overrides {name}" for name in names]
    return found


def bare_locks(modules):
    """Locks that are not made by `guards/locks.py`, and so might be held in a forked child."""
    return [
        f"{module.name}:{node.lineno}"
        for module in modules
        for node in module.nodes
        if isinstance(node, ast.Call) and module.name != "towline.guards.locks"
        if ast.unparse(node.func).rpartition(".")[2] in ("Lock", "RLock", "Condition")
    ]


CHECKS = [upward_imports, cycle, modules_named_in_strings, private_uses, bare_locks]


@pytest.mark.parametrize("check", CHECKS)
def test_the_source_passes(check):
    found = check(MODULES)
    assert not found, "\n".join(found)


def test_every_package_is_installed():
    listed = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    assert towline.__name__ in {module.name for module in MODULES}
    assert [m.package for m in MODULES if f'"{m.package}"' not in listed] == []


@pytest.mark.parametrize(
    ("check", "source"),
    [
        (upward_imports, "def f():\n    from towline.executors.top import name"),
        (upward_imports, "from ..executors import top"),
        (upward_imports, "from towline import launch"),
        (cycle, "if TYPE_CHECKING:\n    from towline.executors.top import Top"),
        (cycle, "def f():\n    import towline.executors.top"),
        (modules_named_in_strings, "sys.modules.get('towline.executors.top')"),
        (private_uses, "thing._field = 1"),
        (private_uses, "getattr(thing, '_field')"),
        (private_uses, "from towline.executors.top import _TABLE"),
        (private_uses, "class Child(Top):\n    def _hook(self): ..."),
        (bare_locks, "lock = threading.RLock()"),
    ],
)
def test_each_check_sees_its_fault(check, source):
    top = """
import towline.guards.low
_TABLE = {}
class Top:
    def _hook(self):
        self._field = 0
"""
    others = [Module("towline", "", True), Module("towline.executors.top", top)]
    assert not check([*others, Module("towline.guards.low", "")])
    assert check([*others, Module("towline.guards.low", source)])
