"""NumPy: its error state is a variable that cannot be pickled, or before NumPy 2 a thread-local."""

from __future__ import annotations

from contextvars import Context, ContextVar
from functools import partial
from typing import Any

import numpy as np

from towline.guards.context import carriers, libraries
from towline.guards.context.carriers import Settable, Setter


def activate() -> None:
    if hasattr(np, "geterrobj"):
        carriers.activate(_ErrorState(np))
    else:
        variable = libraries.variable_set_by(partial(np.seterr, all="ignore"))
        libraries.add_exporter(partial(_export, variable))


def _export(wanted: object, var: ContextVar[Any], context: Context) -> list[Setter] | None:
    if var is not wanted:
        return None
    state = context.copy().run(lambda: (np.geterr(), np.geterrcall(), np.getbufsize()))
    return [("numpy", _set_error_state, state)]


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
