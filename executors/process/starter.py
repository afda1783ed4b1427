"""`Starter`: how a pool's workers start, as fresh interpreters or as forks of a template."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Literal

from towline.executors.core.cpus import usable_cpus
from towline.executors.core.finalizers import do_nothing
from towline.executors.loops.interface import Action
from towline.executors.pool import WorkerSettings
from towline.executors.process import policy, protocol, system
from towline.executors.process.protocol import ToWorker
from towline.executors.process.worker_handle import Start, start_interpreter
from towline.executors.remote import main_module
from towline.executors.remote.forwarding import capture, output
from towline.executors.remote.process_state import settings_packer
from towline.executors.remote.request import pack_initializer, pack_preload
from towline.guards.errors import log
from towline.guards.settings.reloads import reloads
from towline.guards.settings.sending import Version, difference, for_new_worker

if TYPE_CHECKING:
    from towline.executors.process.template.handle import Templates

# Only the template has these. With the first, asking whether
# there is a GPU does not start CUDA. With the second, the workers' tokenizers can use threads.
_FOR_TEMPLATE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TOKENIZERS_PARALLELISM": "false"}


class Starter:
    def __init__(
        self,
        name: str,
        settings: WorkerSettings,
        max_memory: int | None,
        envs: list[dict[str, str]],
        shared_env: dict[str, str],
    ) -> None:
        """`envs` has each worker's variables, and `shared_env` those that are not by its index."""
        self._envs, self._shared_env = envs, shared_env
        self._preload = pack_preload(settings) if settings.preload else None
        self._initializer, self._fds, self._close_fds = _initializer_with_fds(settings)
        self.polls = usable_cpus() > 1
        self._setup = {
            "argv": sys.argv,
            "package": main_module.namespace().get("__package__"),
            "max_tasks": settings.max_tasks,
            "max_memory": max_memory,
            "polls": self.polls,
            "config": capture.pack(copy_context(), output.replaced_streams()),
        }
        self._first_settings: Version = {}
        self._templates: Templates | None = None
        if self._preload and system.can_fork():
            from towline.executors.process.template.handle import Templates

            self._templates = Templates(name, self._plan_template)
        elif self._preload:
            text = "pool %r runs its preload in each worker, since only Linux can fork it safely"
            log().warning(text, name)

    def initial_settings(self) -> Version:
        try:
            now = settings_packer.version()
        except Exception:  # each launch fails with the reason
            return {}
        self._first_settings = self._first_settings or now
        return for_new_worker(self._first_settings, now)

    def plan(self, index: int) -> tuple[Start, Callable[[Version], list[ToWorker]]]:
        """How to start a worker, and its first messages. This waits for `preload` to finish."""
        own = self._envs[index]
        if self._templates:
            template = self._templates.ready(self.initial_settings().get(reloads.name))
            return template.fork, partial(self._messages, "forked", own, None, self._initializer)
        start = partial(start_interpreter, self._environment(own), self._fds)
        return start, partial(self._messages, "fresh", own, self._preload, self._initializer)

    def _plan_template(self) -> tuple[Start, list[ToWorker]]:
        env = self._environment(self._shared_env) | _FOR_TEMPLATE
        settings, own = self.initial_settings(), self._shared_env
        messages = self._messages("template", own, self._preload, None, settings)
        return partial(start_interpreter, env, self._fds), messages

    def _environment(self, own: dict[str, str]) -> dict[str, str]:
        given = {**os.environ, **own}
        return given | policy.thread_limits(given, usable_cpus(), len(self._envs))

    def _messages(
        self,
        kind: Literal["fresh", "template", "forked"],
        env: dict[str, str],
        preload: bytes | None,
        initializer: bytes | None,
        settings: Version,
    ) -> list[ToWorker]:
        setup = {**self._setup, "kind": kind, "env": env}
        first: ToWorker = protocol.SETTINGS, difference({}, settings)
        return [first, (protocol.SETUP, setup, preload, initializer)]

    def cancel_start(self) -> None:
        """The pool has closed, so nobody waits for a `preload` any more."""
        if self._templates:
            self._templates.cancel_start()

    def close(self) -> None:
        """The last worker has gone."""
        if self._templates:
            self._templates.close()
        self._close_fds()

    def after_fork(self) -> None:
        if self._templates:
            self._templates.after_fork()
        self._close_fds()


def _initializer_with_fds(settings: WorkerSettings) -> tuple[bytes | None, list[int], Action]:
    """Its pickle, the descriptors that workers are to inherit, and what closes those."""
    if not settings.initializer:
        return None, [], do_nothing
    if "multiprocessing" not in sys.modules:
        return pack_initializer(settings), [], do_nothing
    from towline.executors.process.inheritance import Inheritance

    inheritance = Inheritance()
    return pack_initializer(settings, inheritance.dumps), inheritance.fds, inheritance.close
