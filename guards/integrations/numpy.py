"""NumPy: its error state is a variable that cannot be pickled, or before NumPy 2 a thread-local."""

from __future__ import annotations

import sys
from contextvars import Context, ContextVar
from functools import partial
from typing import Any

import numpy as np

from towline.guards.context import carriers, libraries
from towline.guards.context.carriers import Settable
from towline.guards.context.libraries import Export
from towline.guards.settings import of_process


def activate() -> None:
    if hasattr(np, "geterrobj"):
        carriers.activate(_ErrorState(np))
    else:
        variable = libraries.variable_set_by(partial(np.seterr, all="ignore"))
        libraries.export_with(variable, _export)
        libraries.comparable[variable] = _changed_error_state
    if printing := getattr(sys.modules.get("numpy._core.printoptions"), "format_options", None):
        libraries.export_as_is(printing, "numpy.printoptions", "numpy")
        libraries.comparable[printing] = _changed_options
    else:
        of_process.activate(_PrintOptions())


def _changed_error_state(var: object, context: Context) -> object:
    return None if (state := _export(context)) == _export(Context()) else state


def _changed_options(var: ContextVar[Any], context: Context) -> object:
    return None if (options := context[var]) == Context().run(var.get) else options


def _export(context: Context) -> Export:
    state = context.copy().run(lambda: (np.geterr(), np.geterrcall(), np.getbufsize()))
    return Export("numpy.errstate", [("numpy", _set_error_state, state)])


class _PrintOptions(of_process.ProcessSettings):
    """Before NumPy 2.1, they are the whole process's."""

    name, module = "numpy.printoptions", "numpy"

    def read(self) -> dict[str, Any]:
        return {"all": np.get_printoptions()}  # one key, as setting any would reset the formatter

    def write(self, key: str, value: Any) -> None:
        np.set_printoptions(**value)


def _set_error_state(modes: Any, callback: Any, buffer_size: int) -> None:
    np.seterr(**modes)
    np.seterrcall(callback)
    np.setbufsize(buffer_size)


class _ErrorState(Settable):
    """The buffer's size, the modes and the callback, or `None` for the defaults."""

    name = "numpy.errstate"
    module = "numpy"
    blank = None

    def __init__(self, numpy: Any) -> None:
        self._read, self._write = numpy.geterrobj, numpy.seterrobj
        self._default = numpy.UFUNC_BUFSIZE_DEFAULT, numpy.ERR_DEFAULT, None

    def capture(self) -> Any:
        state = tuple(self._read())
        return None if state == self._default else state

    def set(self, value: Any) -> None:
        self._write(list(value or self._default))
