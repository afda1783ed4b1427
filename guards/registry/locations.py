"""Where a module keeps a registry, so that another process can find its own there.

Only the modules whose code made the registry are searched, so the search can afford to go deep.
"""

from __future__ import annotations

import importlib
import sys
from types import FrameType
from typing import Any, NamedTuple

from towline.guards.context import crawler

_MOST_MODULES = 4


class Origin(NamedTuple):
    modules: tuple[str, ...]  # those whose code was running when the registry was made
    importing: str | None  # the one whose import made it, if any did


class Location(NamedTuple):
    importing: str | None
    module: str
    path: crawler.Path


def origin_of(frame: FrameType | None) -> Origin:
    """The origin of an object that the code in `frame` is making."""
    modules: dict[str, None] = {}
    while frame:
        name = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "<module>":
            imported = getattr(sys.modules.get(name), "__dict__", None) is frame.f_globals
            if imported and name not in ("__main__", "__mp_main__"):
                return Origin((name, *modules), name)
            break
        if len(modules) < _MOST_MODULES and not name.startswith("towline."):
            modules[name] = None
        frame = frame.f_back
    return Origin(tuple(modules), None)


def locate(target: object, origin: Origin) -> Location | None:
    search = crawler.Crawler((type(target),), deep_in=origin.modules).search
    found = ((name, path) for name in origin.modules for path, v in search(name) if v is target)
    return next((Location(origin.importing, *each) for each in found), None)


def follow(location: Location) -> Any:
    """What this process has there, or `None`."""
    # Not through the import lock if it can be helped: its holder may be waiting for this thread.
    found = crawler.follow(location.module, location.path)
    if found is None and location.importing:  # not imported yet, or not to the end
        importlib.import_module(location.importing)
        return crawler.follow(location.module, location.path)
    return found
