"""For tests that run the examples of the docs and the docstrings."""

import ast
import textwrap
from importlib.util import find_spec


def missing_libraries(source):
    """The packages that `source` imports and that are not installed. towline is never one."""
    names = set()
    for node in ast.walk(ast.parse(textwrap.dedent(source))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module)
    packages = {name.partition(".")[0] for name in names} - {"towline"}
    return sorted(package for package in packages if find_spec(package) is None)
