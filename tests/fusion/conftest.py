import importlib.util

if not all(map(importlib.util.find_spec, ("llvmlite", "scipy"))):
    collect_ignore_glob = ["test_*.py"]
