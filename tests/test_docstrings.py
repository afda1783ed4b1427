"""`help()` is enough: a public name's docstring gives its parameters, and an example that runs."""

import ast
import doctest
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest
from support.examples import missing_libraries

import towline

ROOT = Path(__file__).parent.parent
MODULES = [
    f"towline{part}" for part in ("", ".kernels", ".fusion", ".asgi", ".metrics", ".testing")
]
# Users get these from towline, so their constructors are not public.
NOT_CONSTRUCTED = {"Task", "Node", "DispatchKey", "Broadcast"}

RUNNER = """
import doctest, sys, towline

runner = doctest.DocTestRunner(verbose=False)
for name, line, text in {docstrings!r}:
    names = {{"__name__": "__main__", "towline": towline}}
    runner.run(doctest.DocTestParser().get_doctest(text, names, name, {path!r}, line - 1))
sys.exit(runner.failures > 0)
"""


def public_names():
    for module in map(importlib.import_module, MODULES):
        for name in getattr(module, "__all__", ()):
            yield pytest.param(module, name, id=f"{module.__name__}.{name}")


def parameters(value):
    """With the keys of `**options: Unpack[...]` in place of `options`."""
    try:
        signature = inspect.signature(value)
    except ValueError:  # an error class with the built-in constructor
        return
    for name, parameter in signature.parameters.items():
        if str(parameter.annotation).removeprefix("typing.").startswith("Unpack["):
            options = parameter.annotation
            if isinstance(options, str):
                options = eval(options, vars(inspect.getmodule(value)))
            yield from typing.get_args(options)[0].__annotations__
        elif name != "unwanted":  # which only catches arguments, to refuse them clearly
            yield name


def documented(docstring):
    """The names in backticks, and those that start an entry such as `*args, **kwargs: ...`.

    Options may be left to another public function, with "**options: As for `its_name`".
    """
    if other := re.search(r"\*\*options: As for `(\w+)`", docstring):
        docstring += getattr(towline, other[1]).__doc__
    quoted = re.findall(r"`\**(\w+)`", docstring)
    entries = re.findall(r"^ +((?:\**\w+, )*\**\w+):", docstring, re.MULTILINE)
    return {*quoted, *re.findall(r"\w+", " ".join(entries))}


@pytest.mark.parametrize(("module", "name"), list(public_names()))
def test_a_public_name_documents_its_parameters_and_has_an_example(module, name):
    value = getattr(module, name)
    docstring = inspect.cleandoc(value.__doc__ or "")  # `getdoc` would accept a base class's
    if name not in NOT_CONSTRUCTED:
        assert sorted(set(parameters(value)) - documented(docstring)) == []
    assert ">>> " in docstring.partition("\nExample:\n")[2]


def files_with_examples():
    """Read, not imported, since some modules need an optional library."""
    for folder in "runtime", "executors", "guards":
        for path in sorted((ROOT / folder).rglob("*.py")):
            if ">>> " in path.read_text(encoding="utf-8"):
                yield str(path.relative_to(ROOT))


def docstrings_in(path):
    for node in ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            text = ast.get_docstring(node) or ""
            if ">>> " in text:
                yield getattr(node, "name", path), node.body[0].lineno, text


@pytest.mark.parametrize("path", list(files_with_examples()))
def test_the_examples_in_docstrings_run(script, path):
    """Each file gets a new interpreter, since examples register things and start pools."""
    docstrings, missing = [], set()
    for name, line, text in docstrings_in(path):
        source = "".join(example.source for example in doctest.DocTestParser().get_examples(text))
        if absent := missing_libraries(source):
            missing.update(absent)
        else:
            docstrings.append((name, line, text))
    if docstrings:
        script(RUNNER.format(docstrings=docstrings, path=path), from_file=False)
    if missing:
        pytest.skip(f"some examples need {', '.join(sorted(missing))}")
