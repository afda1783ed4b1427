"""loguru: records are made in a worker at the caller's levels, and go to the caller's sinks."""

from __future__ import annotations

import copy
import functools
import pickle
from types import SimpleNamespace
from typing import Any

import loguru
from loguru import _logger

from towline.executors.remote.forwarding import config
from towline.executors.remote.forwarding.capture import sink_of
from towline.executors.remote.forwarding.config import Config

_logger_class: Any = _logger.Logger
_own_core: Any = vars(loguru.logger)["_core"]
_log_here: Any = getattr(_logger_class, "_log", None)  # if it is missing, the application warns
_DEFAULT_SINK = 0  # the id of the one that importing loguru adds
# The fields that loguru makes itself, which can all be pickled. A patcher may add others.
_FIELDS = {"elapsed", "file", "function", "level", "line", "message", "module", "name"}
_FIELDS |= {"process", "thread", "time"}

# In a worker.


def install() -> None:
    # Not a sink: most applications begin with `logger.remove()`, which the worker's import repeats.
    _logger_class._log = _log


def _log(logger: Any, level: Any, from_decorator: bool, options: Any, *rest: Any) -> None:
    caller = config.current()
    if caller is not None and caller.loguru and logger._core is _own_core:
        logger = object.__new__(_logger_class)
        vars(logger)["_core"] = _view(caller)
    exception, depth, *others = options
    _log_here(logger, level, from_decorator, (exception, depth + 1, *others), *rest)


def _view(caller: Config) -> Any:
    return _view_with(caller, tuple(_own_core.handlers.items()), len(_own_core.levels))


@functools.lru_cache(8)
def _view_with(caller: Config, handlers: tuple[tuple[int, Any], ...], level_count: int) -> Any:
    """The worker's core, as it is under the caller's configuration."""
    least, levels, activation, sinks, formatters = caller.loguru
    # The application writes to the sinks that the same code has added in both processes.
    own = [each for key, each in handlers if key != _DEFAULT_SINK and sink_of(each) not in sinks]
    view = SimpleNamespace(**vars(_own_core))
    view.handlers = {0: _Forwarder(least, formatters, own)}
    view.min_level = min([least, *(handler._levelno for handler in own)])
    view.levels_lookup = levels | _own_core.levels_lookup
    view.activation_list, view.enabled = activation, {}
    view.extra, view.patcher = {}, None  # `_emit` applies those of the process that has the sink
    return view


class _Forwarder:
    """In the place of the worker's sinks."""

    def __init__(self, least: float, formatters: dict[int, bytes], own: list[Any]) -> None:
        self._least, self._formatters, self._own = least, formatters, own

    def emit(self, record: dict[str, Any], level_id: str | None, *how: Any) -> None:
        if record["level"].no >= self._least:
            fields = {key: value for key, value in record.items() if key in _FIELDS}
            if fields["process"].name == "MainProcess":
                process = fields["process"] = copy.copy(fields["process"])
                process.name = f"towline-worker-{process.id}"
            others = record.keys() - _FIELDS - {"exception", "extra"}
            wrapped = {key: config.wrap(record[key]) for key in others}
            extra = {key: config.wrap(value) for key, value in record["extra"].items()}
            error = record["exception"] and self._pack_error(record["exception"], how[0])
            config.post(_handle, fields, wrapped, extra, error, level_id, how)
        if self._own:
            _emit(self._own, record, level_id, how)

    def _pack_error(self, error: Any, from_decorator: bool) -> tuple[Any, dict[int, str]]:
        """With its traceback as each sink shows it, since only this process has the frames."""
        texts = {}
        for wire in {*self._formatters.values()}:
            lines = pickle.loads(wire).format_exception(*error, from_decorator=from_decorator)
            texts[wire] = "".join(lines)
        return config.wrap(error.value), {key: texts[w] for key, w in self._formatters.items()}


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
    packed_error: tuple[Any, dict[int, str]] | None,
    level_id: str | None,
    how: tuple[Any, ...],
) -> None:
    record.update((key, config.unwrap(value)) for key, value in wrapped.items())
    # A bound value that could not go to the worker is still in the task's context here.
    record["extra"] = {**_logger.context.get(), **{k: config.unwrap(v) for k, v in extra.items()}}
    record["elapsed"], record["exception"] = record["time"] - _logger.start_time, None
    handlers, caller = _own_core.handlers, config.current()
    if packed_error:
        error, texts = config.unwrap(packed_error[0]), packed_error[1]
        error = RuntimeError(error) if isinstance(error, str) else error
        parts = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        record["exception"] = _logger.RecordException(*parts)
        handlers = {key: _showing(texts.get(key), handler) for key, handler in handlers.items()}
    if caller and caller.loguru:  # this is itself a worker
        _view(caller).handlers[0].emit(record, level_id, *how)
    else:
        _emit([*handlers.values()], record, level_id, how)


def _showing(text: str | None, handler: Any) -> Any:
    """A handler for the same sink, with the same lock, that shows `text` as the traceback."""
    if text is None:  # it has been added since the launch
        return handler
    twin = object.__new__(type(handler))
    formatter = SimpleNamespace(format_exception=lambda *args, **options: [text])
    vars(twin).update(vars(handler), _exception_formatter=formatter)
    return twin
