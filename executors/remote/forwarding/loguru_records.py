"""loguru: records are made in a worker at the caller's levels, and go to the caller's sinks."""

from __future__ import annotations

import copy
import functools
from types import SimpleNamespace
from typing import Any

import loguru
from loguru import _logger

from towline.executors.remote.forwarding import config
from towline.executors.remote.forwarding.config import Config

_logger_class: Any = _logger.Logger
_own_core: Any = vars(loguru.logger)["_core"]
_log_here: Any = getattr(_logger_class, "_log", None)  # if it is missing, the application warns
_DEFAULT_SINK = 0  # the id of the one that importing loguru adds

# In a worker.


def install() -> None:
    # Not a sink: most applications begin with `logger.remove()`, which the worker's import repeats.
    _logger_class._log = _log


def _log(logger: Any, level: Any, from_decorator: bool, options: Any, *rest: Any) -> None:
    caller = config.current()
    if caller is not None and caller.loguru and logger._core is _own_core:
        logger = object.__new__(_logger_class)
        logger._core = _view(caller, _own_core.handlers, len(_own_core.levels_lookup))
    exception, depth, *others = options
    _log_here(logger, level, from_decorator, (exception, depth + 1, *others), *rest)


def _view(caller: Config, handlers: dict[int, Any], level_count: int) -> Any:
    """The worker's core, as it is under the caller's configuration."""
    view = _last_view(caller)
    if getattr(view, "made_for", None) != (handlers, level_count):
        least, levels, activation, sinks = caller.loguru
        # The application writes to the sinks that the same code has added in both processes.
        own = [
            h
            for key, h in handlers.items()
            if key != _DEFAULT_SINK and vars(h)["_name"] not in sinks
        ]
        vars(view).update(
            vars(_own_core),
            handlers={0: _Forwarder(least, own)},
            min_level=min([least, *(handler._levelno for handler in own)]),
            levels_lookup=levels | _own_core.levels_lookup,
            activation_list=activation,
            enabled={},
            extra={},
            patcher=None,
            made_for=(handlers, level_count),
        )
    return view


@functools.lru_cache(8)
def _last_view(caller: Config) -> SimpleNamespace:
    return SimpleNamespace()


class _Forwarder:
    def __init__(self, least: float, own: list[Any]) -> None:
        self._least, self._own = least, own

    def emit(self, record: dict[str, Any], level_id: str | None, *how: Any) -> None:
        if record["level"].no >= self._least:
            fields = record.copy()
            extra = {key: config.wrap(value) for key, value in fields.pop("extra").items()}
            error = fields.pop("exception")
            if fields["process"].name == "MainProcess":
                process = fields["process"] = copy.copy(fields["process"])
                process.name = f"towline-worker-{process.id}"
            wrapped = {key: config.wrap(fields.pop(key)) for key in fields.keys() - _FIELDS}
            error = config.wrap(error.value) if error and error.value is not None else None
            config.post(_handle, fields, wrapped, extra, error, level_id, how)
        if self._own:
            _emit(self._own, record, level_id, how)


# Those that loguru makes itself, which can all be pickled. A patcher may add others.
_FIELDS = {"elapsed", "file", "function", "level", "line", "message", "module", "name"}
_FIELDS |= {"process", "thread", "time"}


def _emit(handlers: list[Any], record: dict[str, Any], level_id: str | None, how: Any) -> None:
    record["extra"] = {**_own_core.extra, **record["extra"]}
    if _own_core.patcher:
        _own_core.patcher(record)
    for handler in handlers:
        handler.emit(record, level_id if level_id in _own_core.levels else None, *how)


# In the application.


def _handle(
    record: dict[str, Any],
    wrapped: dict[str, Any],
    extra: dict[str, Any],
    wrapped_error: Any,
    level_id: str | None,
    how: tuple[Any, ...],
) -> None:
    record.update((key, config.unwrap(value)) for key, value in wrapped.items())
    # A bound value that could not go to the worker is still in the task's context here.
    record["extra"] = {**_logger.context.get(), **{k: config.unwrap(v) for k, v in extra.items()}}
    record["elapsed"], record["exception"] = record["time"] - _logger.start_time, None
    if wrapped_error:
        error = config.unwrap(wrapped_error)
        error = error if isinstance(error, BaseException) else RuntimeError(error)
        record["exception"] = _logger.RecordException(type(error), error, error.__traceback__)
    caller = config.current()
    if caller and caller.loguru:  # this is itself a worker
        _view(caller, _own_core.handlers, len(_own_core.levels_lookup)).handlers[0].emit(
            record, level_id, *how
        )
    else:
        _emit([*_own_core.handlers.values()], record, level_id, how)
