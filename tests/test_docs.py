"""Each `python` block of the documentation is a whole script. A `py` block is a fragment."""

import re
from pathlib import Path

import pytest
from support.examples import missing_libraries

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python[ \t]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def examples():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            yield pytest.param(block[2], id=f"{page.relative_to(ROOT)}:{line}")


@pytest.mark.parametrize("source", list(examples()))
def test_documented_example_runs(script, source):
    if missing := missing_libraries(source):
        pytest.skip(f"needs {', '.join(missing)}")
    script(source)


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("import os, not_installed.part", ["not_installed"]),
        ("def f():\n    from not_installed import name", ["not_installed"]),
        ("import towline.not_a_module", []),
        ("from towline.not_a_module import name", []),
    ],
)
def test_an_example_is_skipped_only_for_another_library(source, missing):
    assert missing_libraries(source) == missing
