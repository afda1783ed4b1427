"""joblib: what `parallel_config` sets is a thread-local."""

from __future__ import annotations

from typing import Any

from joblib import parallel

from towline.guards.context import carriers
from towline.guards.settings.of_thread import ThreadSettings

_local, _defaults = vars(parallel)["_backend"], parallel.default_parallel_config
_OWN = parallel.ThreadingBackend.__module__


def activate() -> None:
    name = "joblib.parallel_config"
    carriers.activate(
        ThreadSettings(name, "joblib", _defaults, _read, _write, export=_unused, store=_local)
    )


def _read() -> list[Any]:
    return [*vars(_local).get("config", _defaults).values()]


def _write(table: dict[str, Any]) -> None:
    _local.config = {key: _unused(value) for key, value in table.items()}


def _unused(value: Any) -> Any:
    """joblib's own back ends hold the pool of the call that uses them, so each task needs one."""
    kind = type(value)
    if not (isinstance(value, parallel.ParallelBackendBase) and kind.__module__ == _OWN):
        return value
    return kind(
        nesting_level=value.nesting_level,
        inner_max_num_threads=value.inner_max_num_threads,
        **value.backend_kwargs,
    )
