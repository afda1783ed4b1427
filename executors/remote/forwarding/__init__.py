"""Forwarding a worker's log records, warnings, spans and output to the application."""

from __future__ import annotations

import sys

from towline.executors.remote.forwarding import config, warning_filters
from towline.guards.context.back_channel import BackChannel
from towline.guards.context.import_hooks import ImportWatcher


def install() -> None:
    """Once in each worker. The code for logs and for spans loads only after its library has."""
    libraries = {"logging", "loguru", "opentelemetry.trace"}
    for name in libraries & sys.modules.keys():
        _install_for(name)
    ImportWatcher(libraries.__contains__, _install_for).install()
    warning_filters.install()


def put_in_force(channel: BackChannel, wire: bytes) -> config.Config:
    """Forward what the code on this channel produces, as the caller's `capture.pack` says."""
    caller = config.put_in_force(channel, wire)
    if any(caller.replaced):
        from towline.executors.remote.forwarding import output

        output.install()
    return caller


def _install_for(library: str) -> None:
    if library == "logging":
        from towline.executors.remote.forwarding import log_records

        log_records.install()
    elif library == "loguru":
        from towline.executors.remote.forwarding import loguru_records

        loguru_records.install()
    else:
        from towline.executors.remote.forwarding import spans

        spans.install()
