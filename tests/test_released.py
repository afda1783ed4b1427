"""Programs written against a release keep working: its public-API tests still run, unchanged.

`released/` has a file for each release, with a digest of each of its tests that used only public
names. Such a test may be moved or renamed, but not edited or removed, unless it asserts that
something does not work which now does. To pin a new release:

    python tests/test_released.py > tests/released/VERSION.txt
"""

import ast
import hashlib
import re
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
PUBLIC = r"towline(\.(asgi|fusion|joblib|kernels|metrics|testing))?"
PRIVATE = [r"(?<!self)(?<!os)(?<!sys)\._[a-z]", r"towline\.(executors|guards)"]
NOT_OF_THE_API = "test_docs.py", "test_layers.py", "test_structure.py", "test_released.py"

# These asserted a limit of `fuse` that is gone. `docs/fusion.md` tells users of each change.
SUPERSEDED = {
    "test_what_cannot_be_traced_is_a_clear_error": "writes work; the rest raises only if strict",
    "test_a_function_is_cut_into_these_segments": "a slice is no longer a segment of its own",
    "test_code_that_needs_a_numbers_value_gets_a_trace_for_each": "np.zeros(n) needs no new trace",
}


def digest(source):
    return hashlib.sha256(re.sub(r"\s|def test_\w+", "", source).encode()).hexdigest()[:12]


def read_tests(folder):
    """The name and source of each test, and whether it uses only public names."""
    for path in sorted(folder.rglob("test_*.py")):
        if path.name in NOT_OF_THE_API:
            continue
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
        body = ast.parse("".join(lines)).body
        inside = [
            rf"\b{alias.asname or alias.name}\b"
            for node in body
            if isinstance(node, ast.ImportFrom) and node.module.startswith("towline")
            if not re.fullmatch(PUBLIC, node.module)
            for alias in node.names
        ]
        for node in body:
            if getattr(node, "name", "").startswith("test_"):
                first = min(each.lineno for each in [node, *node.decorator_list])
                source = "".join(lines[first - 1 : node.end_lineno])
                yield node.name, source, not re.search("|".join([*PRIVATE, *inside]), source)


@pytest.mark.parametrize("release", sorted(path.name for path in TESTS.glob("released/*.txt")))
def test_the_public_tests_of_a_release_are_here_unchanged(release):
    pinned = [line.split() for line in (TESTS / "released" / release).read_text().splitlines()]
    present = {digest(source) for _, source, _ in read_tests(TESTS)}
    assert len(pinned) > 500
    assert [name for old, name in pinned if old not in present] == [
        name for _, name in pinned if name in SUPERSEDED
    ]


if __name__ == "__main__":
    for name, source, is_public in read_tests(Path(sys.argv[1]) if sys.argv[1:] else TESTS):
        if is_public:
            print(digest(source), name)
