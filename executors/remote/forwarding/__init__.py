"""Forwarding a worker's log records, warnings and spans to the application."""

from __future__ import annotations

import sys

from towline.executors.remote.forwarding import warning_filters
from towline.guards.context.import_hooks import ImportWatcher


def install() -> None:
    """Once in each worker. The code for logs and for spans loads only after its library has."""
    libraries = {"logging", "opentelemetry.trace"}
    for name in libraries & sys.modules.keys():
        _install_for(name)
    ImportWatcher(libraries.__contains__, _install_for).install()
    warning_filters.install()


def _install_for(library: str) -> None:
    if library == "logging":
        from towline.executors.remote.forwarding import log_records

        log_records.install()
    else:
        from towline.executors.remote.forwarding import spans

        spans.install()
