"""In the template: making a fork safe after `preload`, or saying why it cannot be."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from contextlib import suppress
from time import monotonic

from towline.guards.errors import TowlineError, log

_PATIENCE = 1.0  # seconds for threads that are about to end
# How the threads of native libraries are named that wait for them for ever after a fork.
_UNSAFE = {
    "Polars": ("polars-",),
    "JAX": ("tf_", "xla", "pjrt"),
    "gRPC": ("grpc", "event_engine"),
    "torch.jit.fork": ("PTThreadPool",),
}
_PAUSE_HARD = 2  # OpenMP's `omp_pause_hard`

_single_threaded: list[ctypes.CDLL] = []


class UnsafeFork(TowlineError):
    def __init__(self, started: str) -> None:
        super().__init__(
            f"its preload has started {started}, which would not work in a forked worker; "
            "do that part in the pool's `initializer`, which runs in each worker"
        )


def prepare() -> None:
    """Raises `UnsafeFork`."""
    if _has_started_cuda():
        raise UnsafeFork("CUDA")
    if names := _python_threads():
        raise UnsafeFork(f"threads ({', '.join(map(repr, names))})")
    native = _native_threads()
    for library, prefixes in _UNSAFE.items():
        if any(name.startswith(prefixes) for name in native):
            raise UnsafeFork(f"the threads of {library}")
    is_parallel = os.getenv("TOKENIZERS_PARALLELISM", "").lower() in ("true", "1", "on", "yes")
    if is_parallel and "tokenizers" in sys.modules:
        raise UnsafeFork("the threads of tokenizers, by setting TOKENIZERS_PARALLELISM")
    _stop_openmp()


def after_fork() -> None:
    for library in _single_threaded:
        library.omp_set_num_threads(1)


def _has_started_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)  # else not initialised


def _python_threads() -> list[str]:
    deadline, names = monotonic() + _PATIENCE, []
    for thread in threading.enumerate():
        if thread.name == "tqdm_monitor":  # any progress bar leaves one, and can start another
            thread.exit()  # type: ignore[attr-defined]
        is_ours = thread is threading.current_thread() or thread.name.startswith("towline-")
        if not is_ours and type(thread).__name__ != "_DummyThread":
            thread.join(max(deadline - monotonic(), 0))
            names += [thread.name] * thread.is_alive()
    return names


def _native_threads() -> list[str]:
    names = []
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with (
                suppress(OSError),
                open(f"/proc/self/task/{thread}/comm", errors="replace") as file,
            ):
                names.append(file.read())
    return names


def _stop_openmp() -> None:
    """GNU's would wait in a worker for the template's threads. Other kinds prepare for a fork."""
    paths: set[str] = set()
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line.rstrip("\n").split(maxsplit=5)[-1] for line in maps if "/libgomp" in line}
    for path in filter(os.path.exists, paths):
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        pause = getattr(library, "omp_pause_resource_all", None)
        if (pause is None or pause(_PAUSE_HARD)) and library.omp_get_max_threads() > 1:
            _single_threaded.append(library)
            log().warning(
                "%s is too old to stop its threads before a fork, so it gets one thread in each "
                "worker. For more, load it in the pool's `initializer`, and not in `preload`",
                path,
            )
