"""loguru: its logger holds the sinks, so another process gets its own logger in place of a copy."""

from __future__ import annotations

from typing import Any

import loguru
from loguru import _logger

from towline.guards.context import libraries
from towline.guards.context.compatibility import require

_logger_object: Any = loguru.logger


def activate() -> None:
    core = _logger_object._core
    # With these, too, workers' records are sent back.
    require(_logger, "Logger._log", "context", "start_time")
    require(core, "handlers", "min_level", "levels_lookup", "activation_list", "extra", "patcher")
    libraries.import_first[__name__] = "loguru"
    libraries.reducers[type(core)] = _reduce
    libraries.export_as_is(_logger.context, "loguru.contextualize", "loguru")


def _reduce(core: object) -> tuple[Any, ...] | None:
    return (_own_core, ()) if core is _logger_object._core else None


def _own_core() -> object:
    return _logger_object._core
