"""Telling the user's code from libraries', and naming a line of it."""

from __future__ import annotations

import linecache
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType
from typing import Any

_INSTALLED = *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen"


def package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_users(namespace: dict[str, Any], home: str) -> bool:
    """Whether a module's globals are of the package `home`, or of none that is installed."""
    package, file = package_of(namespace), str(namespace.get("__file__"))
    if package in (home, "__main__"):
        return True
    is_installed = file.startswith(_INSTALLED) or "site-packages" in file
    return not (is_installed or package == "towline" or package in sys.builtin_module_names)


def first_line(frames: Iterable[tuple[FrameType, int]], home: str) -> str | None:
    for frame, number in frames:
        if is_users(frame.f_globals, home):
            return line(frame.f_code.co_filename, number)
    return None


def line(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()
    return f"{file}, line {number}" + f": {text}" * bool(text)
