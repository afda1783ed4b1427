"""Log records: made in a worker at the caller's levels, and handled in the application."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Iterator
from typing import Any

from towline.executors.remote.forwarding import config
from towline.executors.remote.forwarding.capture import kind_of
from towline.executors.remote.forwarding.config import Config

_is_enabled_for = logging.Logger.isEnabledFor
_effective_level = logging.Logger.getEffectiveLevel
_call_handlers = logging.Logger.callHandlers


# In a worker.


def install() -> None:
    # Not a handler on the root: that would miss loggers that do not propagate, turn `basicConfig`
    # into a no-op, and need levels to be set for the whole process.
    logger: Any = logging.Logger
    logger.isEnabledFor, logger.getEffectiveLevel, logger.callHandlers = _enabled, _level, _forward


def _lineage(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger:
        yield logger
        logger = logger.parent


@functools.lru_cache(1024)
def _names(name: str) -> tuple[str, ...]:
    """A logger's name and its ancestors', some of which may exist only in the application."""
    parts = name.split(".")
    return *(".".join(parts[:count]) for count in range(len(parts), 0, -1)), logging.root.name


def _level(logger: logging.Logger) -> int:
    caller = config.current()
    if caller is None:
        return _effective_level(logger)
    own: Any = logger
    for name in _names(logger.name):
        level = logging.NOTSET
        if own and own.name == name:
            level, own = own.level, own.parent
        if level := caller.levels.get(name, level):
            return int(level)
    return logging.NOTSET


def _enabled(logger: logging.Logger, level: int) -> bool:
    caller = config.current()
    if caller is None:
        return _is_enabled_for(logger, level)
    if logger.disabled or level <= caller.floor or level <= logger.manager.disable:
        return False
    return level >= _level(logger)


def _forward(logger: logging.Logger, record: logging.LogRecord) -> None:
    caller = config.current()
    if caller is None:
        _call_handlers(logger, record)
        return
    heard = not caller.handlers.keys().isdisjoint(_names(logger.name))
    if heard or not logger.hasHandlers():
        config.post(_handle, logger.name, *_pack(record))
    for each in _lineage(logger):
        for handler in each.handlers:
            if record.levelno >= handler.level and not (heard and _repeats(handler, each, caller)):
                handler.handle(record)
        if not each.propagate:
            break


def _repeats(handler: logging.Handler, logger: logging.Logger, caller: Config) -> bool:
    """Whether the application will write what this handler of the worker's would."""
    stream = getattr(handler, "stream", None)
    if stream is not None and stream in (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__):
        return True
    return kind_of(handler) in caller.handlers.get(logger.name, ())


def _pack(record: logging.LogRecord) -> tuple[dict[str, Any], dict[str, Any]]:
    """The record's plain fields, and those that may not survive pickling."""
    fields = vars(record).copy()
    args = record.args or ()
    template = type(record.msg) is str and type(args) is tuple and all(map(config.is_atom, args))
    if not template and (args or type(record.msg) is not dict):  # structlog's message is a dict
        try:
            fields.update(msg=record.getMessage(), args=())
        except Exception:  # the application's handlers will report it, as `logging` does
            pass
    plain = {"args": fields.pop("args")} if template else {}
    if record.exc_info and record.exc_info[1] is not None:
        text = record.exc_text or logging.Formatter().formatException(record.exc_info)
        fields.update(exc_info=record.exc_info[1], exc_text=text)
    else:
        fields["exc_info"] = None
    if record.processName == "MainProcess":
        fields["processName"] = f"towline-worker-{record.process}"
    plain.update((name, value) for name, value in fields.items() if config.is_atom(value))
    return plain, {name: config.wrap(value) for name, value in fields.items() if name not in plain}


# In the application.


def _handle(name: str, fields: dict[str, Any], wrapped: dict[str, Any]) -> None:
    fields.update((key, config.unwrap(value)) for key, value in wrapped.items())
    error, fields["exc_info"] = fields["exc_info"], None
    if isinstance(error, BaseException):
        fields.update(exc_info=(type(error), error, error.__traceback__), exc_text=None)
    if fields["levelname"] == f"Level {fields['levelno']}":  # the application may have named it
        del fields["levelname"]
    # Through the application's factory, which may add fields from the task's context.
    keys = "name", "levelno", "pathname", "lineno", "msg", "args", "exc_info", "funcName"
    record = logging.getLogRecordFactory()(*(fields[key] for key in keys), fields["stack_info"])
    since_start = record.relativeCreated + 1000 * (fields["created"] - record.created)
    vars(record).update(fields, relativeCreated=since_start)
    logging.getLogger(name).handle(record)
