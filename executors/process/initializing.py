"""In a new worker or template: taking the application's settings, and running the pool's set-up."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from towline.executors.core.invoke import NO_KEYWORDS, invoke
from towline.executors.remote import forwarding, main_module, runner
from towline.executors.remote.forwarding import warning_filters
from towline.guards.context.back_channel import BackChannel
from towline.guards.context.snapshot import keep_initial
from towline.guards.errors import describe
from towline.guards.settings.reloads import reloads


def initialize(
    channel: BackChannel,
    settings: Any,
    setup: dict[str, Any],
    preload: bytes | None,
    initializer: bytes | None,
) -> tuple[BaseException, str] | None:
    """If it cannot start: the error, and the reason in words."""
    caller = forwarding.put_in_force(channel, setup["config"])
    _follow(settings, setup)
    steps: list[tuple[str, Callable[[], object]]] = []
    for role, wire in ("preload", preload), ("initializer", initializer):
        if wire:
            loaded: list[Any] = []
            steps.append((f"its {role} cannot be unpickled: ", partial(_load, wire, loaded)))
            steps.append((f"its {role} raised ", partial(_call, loaded)))
    if setup["kind"] == "template":
        forking().before_preload()
        steps.append(("", forking().after_preload))
    for prefix, step in steps:
        try:
            warning_filters.apply(caller)
            step()
        except BaseException as error:
            return error, prefix + describe(error) if prefix else str(error)
    channel.collect(last=setup["kind"] == "template")
    return None


def _follow(settings: Any, setup: dict[str, Any]) -> None:
    # A copy, so that the first task's are followed even if they are the same.
    parts = settings.copy(), setup["env"]
    if setup["kind"] == "forked":
        os.environ.update(setup["env"])
        runner.follower.resume(*parts)
        forking().after_connecting()
    else:
        sys.argv[:] = setup["argv"]
        main_module.namespace()["__package__"] = setup["package"]
        runner.follower.start(*parts)
    reloads.is_outdated = False  # what it has imported so far is new


def _load(wire: bytes, loaded: list[Any]) -> None:
    loaded += runner.unpack_quietly(wire)[0]


def _call(loaded: list[Any]) -> None:
    fn, args = loaded
    invoke(Context(), (), fn, args, NO_KEYWORDS)
    keep_initial()


def forking() -> Any:
    """That module, which only a template and its workers need."""
    from towline.executors.process.template import forking

    return forking
