"""Packing a caller's log levels, warning filters and sampler, which a worker reads as a `Config`.

Each part is remembered until it changes. Every memo is replaced whole, and any thread may call.
"""

from __future__ import annotations

import itertools
import logging
import os
import pickle
import sys
import warnings
from contextvars import Context
from typing import Any

from towline.executors.remote.forwarding import output
from towline.guards.context import carriers, compatibility, libraries
from towline.guards.context.export import warn_stays

_KEY, _EPOCH = object(), object()
_root: Any = logging.root
_every_handler: list[Any] = logging._handlerList  # type: ignore[attr-defined]
# From 3.14, `catch_warnings` may keep its filters in a context variable.
scoped_filters: Any = getattr(warnings, "_warnings_context", None)
if scoped_filters is not None:
    carriers.never_exported.add(scoped_filters)

_versions = itertools.count()
_filters: tuple[object, list[Any], Any] = None, [], None
_last: tuple[tuple[object, ...], bytes] = (), b""


def probe() -> list[object]:
    """A quick look at all that `pack` reads, except `scoped_filters`."""
    filters: Any = warnings.filters
    modules = sys.modules
    epoch = _root._cache.get(_EPOCH) or _root._cache.setdefault(_EPOCH, object())  # see `_logs`
    marks = [epoch, len(_every_handler), len(_root.handlers), filters, filters.copy]
    if "opentelemetry.trace" in modules:
        marks.append(getattr(modules["opentelemetry.trace"], "_TRACER_PROVIDER", None))
    if "loguru" in modules:
        marks.append(_loguru())
    return marks


def pack(context: Context, streams: output.Streams | None) -> bytes:
    """The same object for as long as the settings stay the same."""
    global _last
    logs, filters, last = _logs(), _warning_filters(context), _last
    provider = getattr(sys.modules.get("opentelemetry.trace"), "_TRACER_PROVIDER", None)
    loguru = _loguru() if "loguru" in sys.modules else None
    replaced = output.which(streams) if streams else (False, False)
    if (sources := (logs, filters, provider, loguru, replaced)) != last[0]:
        wire = logs, filters, _sampler(provider), _loguru_wire(loguru), replaced
        last = _last = sources, pickle.dumps(wire)
    return last[1]


def _loguru() -> object:
    """The least level of any sink, the levels, the disabled modules and the sinks."""
    if compatibility.LOGURU in compatibility.lost or "loguru" in libraries.dormant_until_export:
        return None
    core = sys.modules["loguru"].logger._core
    return core.min_level, core.levels_lookup.copy(), core.activation_list, core.handlers


def _loguru_wire(loguru: Any) -> object:
    """With the sinks' identities and their pickled traceback formatters in the sinks' place."""
    if loguru is None:
        return None
    *levels, handlers = loguru
    formatters = {key: pickle.dumps(h._exception_formatter) for key, h in handlers.items()}
    return *levels, [*map(sink_of, handlers.values())], formatters


def sink_of(handler: Any) -> tuple[object, ...]:
    """What a loguru sink has in common with the one that the same code adds in another process."""
    code = getattr(vars(handler._sink).get("_function"), "__code__", None)
    return vars(handler)["_name"], code and (code.co_filename, code.co_firstlineno)


def _logs() -> object:
    # `logging` empties this cache whenever any level is set, which saves a pass over all loggers.
    memo: Any = _root._cache.get(_KEY)
    counts = len(_every_handler), len(_root.handlers)
    if memo and memo[0][0] == counts:
        return memo[0][1]
    memo = _root._cache[_KEY] = []  # first, so that a change during the pass discards it
    known = _root.manager.loggerDict.copy().values()
    loggers = [_root, *(each for each in known if isinstance(each, logging.Logger))]
    levels = {logger.name: int(logger.level) for logger in loggers if logger.level}
    if _root.handlers or _root.level != logging.WARNING:
        levels[_root.name] = int(_root.level)
    else:  # nothing was set here, so what an initializer sets may stand
        del levels[_root.name]
    handlers = {
        logger.name: kinds
        for logger in loggers
        if (kinds := [kind_of(h) for h in logger.handlers if type(h) is not logging.NullHandler])
    }
    logs = levels, int(_root.manager.disable), handlers
    memo.append((counts, logs))
    return logs


def kind_of(handler: logging.Handler) -> tuple[str, str]:
    """What a handler has in common with the one that the same code makes in another process."""
    return type(handler).__qualname__, str(getattr(handler, "baseFilename", ""))


def _warning_filters(context: Context) -> object:
    global _filters
    scope = scoped_filters and context.get(scoped_filters)
    filters: Any = scope._filters if scope else warnings.filters
    last = _filters
    if filters is last[0] and filters == last[1]:
        return last[2]
    copy = list(filters)
    rules = [
        (action, _pattern(text), (kind.__module__, kind.__qualname__), _pattern(module), line)
        for action, text, kind, module, line in copy
        if isinstance(kind, type)
    ]
    # As in one process, a warning that has been shown is shown again once the filters have changed.
    packed = (os.getpid(), next(_versions)), rules
    _filters = filters, copy, packed
    return packed


def _pattern(matcher: Any) -> object:
    if hasattr(matcher, "pattern"):
        return matcher.pattern, matcher.flags
    return matcher if matcher is None else str(matcher)


def _sampler(provider: Any) -> bytes | None:
    """`None` if spans are not recorded here; empty if the sampler cannot travel."""
    libraries.wake_for_export()
    if compatibility.SPANS in compatibility.lost:
        return None
    if not hasattr(provider, "_active_span_processor"):
        # This may itself be a worker, whose spans go on to its own application.
        return provider.sampler_wire() if hasattr(provider, "sampler_wire") else None
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(provider.sampler))
    except Exception as error:
        warn_stays("OpenTelemetry's sampler", f"it cannot be pickled ({error!r})")
        return b""
