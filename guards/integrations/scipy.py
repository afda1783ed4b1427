"""SciPy: the error state of `special` and the workers of `fft` are thread-locals."""

from __future__ import annotations

import sys
from typing import Any

from towline.guards.context import carriers, compatibility
from towline.guards.settings import of_process
from towline.guards.settings.of_thread import ThreadSettings


def activate_module(name: str) -> None:
    (_activate_fft if name == "scipy.fft" else _activate_special)(sys.modules[name])


def _activate_special(special: Any) -> None:
    name, geterr, seterr = "scipy.special.errstate", special.geterr, special.seterr
    if compatibility.is_older("scipy", "1.15"):  # it is the whole process's
        accessor = geterr, lambda table: seterr(**table)
        of_process.activate(of_process.Accessors(name, "scipy.special", {"all": accessor}))
        return
    defaults = {key: "raise" if key == "memory" else "ignore" for key in geterr()}
    carriers.activate(
        ThreadSettings(
            name, "scipy.special", defaults, lambda: [*geterr().values()], lambda t: seterr(**t)
        )
    )


def _activate_fft(fft: Any) -> None:
    local = fft.get_workers.__globals__["_config"]
    carriers.activate(
        ThreadSettings(
            "scipy.fft.workers",
            "scipy.fft",
            {"default_workers": 1},
            read=lambda: [vars(local).get("default_workers", 1)],
            write=lambda table: vars(local).update(table),
            store=local,
        )
    )
