"""In the template: forking a worker, and what the worker must not keep of the template."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from towline.executors.core import finalizers
from towline.executors.process.template import safety, seeds
from towline.executors.remote.forwarding import warning_filters
from towline.guards.registry import sync

before_preload = seeds.watch


def after_preload() -> None:
    """Raises `UnsafeFork`."""
    safety.prepare()
    gc.collect()
    seeds.find()


def fork(run_worker: Callable[[], object]) -> int:
    """Returns the worker's id. The worker itself never returns."""
    _flush(sys.stdout, sys.stderr)
    gc.freeze()  # a collection in a worker would write to every object, and so copy its page
    warning_filters.muted = True  # Python's own warning counts the threads that are harmless too
    try:
        pid = os.fork()
    finally:
        warning_filters.muted = False
    if not pid:
        _be_worker(run_worker)
    return pid


def after_connecting() -> None:
    """In a new worker, once it has its back channel and that has its exit handler."""
    sync.start_from_nothing()
    for handler in finalizers.exit_handlers:
        atexit.register(handler)


def exit_status(pid: int) -> int | None:
    """Reap a worker that has exited."""
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # `preload` has set SIGCHLD to be ignored
        return None


def _be_worker(run_worker: Callable[[], object]) -> NoReturn:
    status = 1
    try:
        os.setsid()
        _drop_exit_handlers()
        safety.after_fork()
        seeds.renew()
        run_worker()
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        try:
            _finish()
        finally:
            os._exit(status)


def _drop_exit_handlers() -> None:
    """They are the template's. One may delete a folder that the other workers still use."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(vars(finalize)["_registry"]):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


def _finish() -> None:
    """What an interpreter does at its exit, short of finalizing the template's objects."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    if logging := sys.modules.get("logging"):
        logging.shutdown()
    files = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]  # its own
    _flush(sys.stdout, sys.stderr, *files)


def _flush(*files: Any) -> None:
    for file in files:
        with suppress(Exception):  # closed, say
            file.flush()
