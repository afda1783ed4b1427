"""Carriers that other libraries ship, as entry points of the group `towline.carriers`.

An entry point is named after the module that it waits for. Its function is called, with no
arguments, before the first launch that follows the import of that module.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from towline.guards.context import carriers, compatibility, libraries
from towline.guards.errors import describe

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "towline.carriers"


def look_up() -> None:
    # Importing and asking `importlib.metadata` would add about 50 ms to each first launch.
    if not any(map(_may_have_some, {*sys.path})):
        return
    from importlib import metadata

    for point in metadata.entry_points(group=GROUP):
        libraries.dormant[point.name] = partial(_load, point, libraries.dormant.get(point.name))


def _may_have_some(folder: str) -> bool:
    try:
        names = [name for name in os.listdir(folder or os.curdir) if name.endswith("-info")]
    except NotADirectoryError:  # an archive
        return True
    except (OSError, TypeError):
        return False
    for name in names:
        if os.access(path := f"{folder or os.curdir}/{name}/entry_points.txt", os.R_OK):
            with open(path, "rb", buffering=0) as file:
                if GROUP.encode() in file.read():
                    return True
    return False


def _load(point: EntryPoint, earlier: Callable[[], None] | None) -> None:
    if earlier:
        earlier()
    before = carriers.active
    try:
        point.load()()
    except Exception as error:
        compatibility.warn_later(
            f"the entry point {point.value} failed ({describe(error)}), so the state of "
            f"{point.name} will not reach tasks. Upgrade or remove the package that has it."
        )
    for carrier in carriers.active:
        if carrier not in before and isinstance(carrier, carriers.UserCarrier):
            carrier.module = point.name  # a task imports the library, not its entry point's module
