"""The standard library: the environment, and the settings of the interpreter and its modules."""

from __future__ import annotations

import _locale
import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from towline.guards.settings import of_process
from towline.guards.settings.of_process import Accessors, Table, reader
from towline.guards.settings.reloads import reloads

# Each worker has its own share of the cores and devices.
_LIBRARIES = "OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "NUMBA", "RAYON"
_NEVER_SENT = {
    *(f"{library}_NUM_THREADS" for library in _LIBRARIES),
    *("VECLIB_MAXIMUM_THREADS", "OMP_THREAD_LIMIT", "NUMEXPR_MAX_THREADS", "POLARS_MAX_THREADS"),
    "CUDA_VISIBLE_DEVICES",
}
_CATEGORIES = "ALL", "COLLATE", "CTYPE", "MESSAGES", "MONETARY", "NUMERIC", "TIME"


class _Environment(of_process.ProcessSettings):
    name, module = "environ", "os"
    summary = "os.environ, except thread limits, CUDA_VISIBLE_DEVICES and the pool's own env"
    has_fixed_keys, is_inherited = False, True

    def read(self) -> Any:
        # Its own dictionary of bytes is compared 100 times sooner. A mock may have none.
        return getattr(os.environ, "_data", os.environ)

    def probes(self) -> list[Callable[[], Any]]:
        return [partial(attrgetter("environ._data"), os)]

    def table(self, raw: Any) -> Table:
        pairs = ((os.fsdecode(name), os.fsdecode(value)) for name, value in raw.items())
        return {name: value for name, value in pairs if name not in _NEVER_SENT}

    def write(self, key: str, value: str) -> None:
        os.environ[key] = value

    def remove(self, key: str) -> None:
        os.environ.pop(key, None)

    def variables(self, key: str) -> Sequence[str]:
        return (key,)


_ENVIRONMENT = _Environment()


def _activate_interpreter() -> None:
    locale = partial(_locale.setlocale, _locale.LC_ALL)
    accessors: dict[str, of_process.Accessor] = {
        "locale": (locale, locale),
        "time zone": (reader(time, "timezone", "tzname"), lambda _: time.tzset()),
        "recursion limit": (sys.getrecursionlimit, sys.setrecursionlimit),
        "integer digits": (sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    }
    variables = {
        "locale": ["LANG", *(f"LC_{category}" for category in _CATEGORIES)],
        "integer digits": ["PYTHONINTMAXSTRDIGITS"],
    }
    of_process.activate(_ENVIRONMENT)  # first, since `tzset` reads it
    interpreter = Accessors("python", "os", accessors, variables)
    interpreter.summary = f"the {', '.join(accessors)}"
    of_process.activate(interpreter)
    of_process.activate(reloads)


def activate_module(name: str) -> None:
    module = sys.modules[name]
    accessors: dict[str, of_process.Accessor]
    probes = None
    match name:
        case "os":
            return _activate_interpreter()
        case "calendar":
            accessors = {"first weekday": (module.firstweekday, module.setfirstweekday)}
            probes = [reader(module, "c._firstweekday")]
        case "_csv":
            accessors = {"field size limit": (module.field_size_limit, module.field_size_limit)}
        case "gettext":
            accessors = {
                "domain": (module.textdomain, module.textdomain),
                "folders": (module._localedirs.copy, module._localedirs.update),
            }
            probes = [reader(module, "_current_domain", "_localedirs")]
        case "multiprocessing":
            # As its own children get it. Managers and their proxies need it.
            process = module.current_process
            accessors = {
                "authkey": (
                    lambda: bytes(process().authkey),
                    lambda key: setattr(process(), "authkey", key),
                )
            }
            probes = [reader(module.process, "_current_process._config")]
        case "_socket":
            accessors = {"timeout": (module.getdefaulttimeout, module.setdefaulttimeout)}
        case "tempfile":
            # With the variable, since a worker remembers the folder that it found there.
            accessors = {
                "folder": (
                    lambda: (module.tempdir, _ENVIRONMENT.read().get(b"TMPDIR")),
                    lambda pair: setattr(module, "tempdir", pair[0]),
                )
            }
            probes = [reader(module, "tempdir")]  # the environment has a probe of its own
    settings = Accessors(name.lstrip("_"), name, accessors, {"folder": ["TMPDIR"]}, probes)
    settings.summary = f"its {' and '.join(accessors)}"
    of_process.activate(settings)
