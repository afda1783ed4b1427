"""joblib's back end "towline", which runs on the current runtime's process pool.

Importing this module registers it.
"""

from __future__ import annotations

import sys
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from joblib import register_parallel_backend
from joblib.parallel import (
    AutoBatchingMixin,
    FallbackToBackend,
    ParallelBackendBase,
    SequentialBackend,
)

from towline.executors.core.outcome import Site
from towline.executors.core.waiting import slot_released
from towline.executors.future import InterruptibleFuture
from towline.guards.context import compatibility
from towline.parallel.batches import Batches
from towline.pools import Target, pool_for

__all__: list[str] = []

_reduce_memmap: Any = None
with compatibility.checking("joblib", "its back end `towline` will copy memory maps, or fail"):
    from joblib import _memmapping_reducer

    _reduce_memmap = _memmapping_reducer.reduce_array_memmap_backward
compatibility.report()


class TowlineBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """joblib shares one of these among all the `Parallel` objects of a `parallel_config` block."""

    supports_retrieve_callback = True

    def __init__(self, nesting_level: int | None = None) -> None:
        super().__init__(nesting_level=nesting_level)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0; use -1 for every worker of the process pool")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        return max(pool_for("process").parallelism() + 1 + n_jobs, 1)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **_: object) -> int:
        # So each gets its own, or one's error would cancel another's work.
        own = SequentialBackend if self.effective_n_jobs(n_jobs) == 1 else TowlineSession
        raise FallbackToBackend(own(nesting_level=self.nesting_level))

    def get_nested_backend(self) -> tuple[Any, None]:
        """As joblib's own do: threads, then no parallelism. But these threads have the state."""
        level = (self.nesting_level or 0) + 1
        return (TowlineBackend if level == 1 else SequentialBackend)(nesting_level=level), None


class TowlineSession(TowlineBackend):
    """Serves one `Parallel` object, which makes one call at a time."""

    _batches: Batches

    def configure(self, n_jobs: int = 1, parallel: Any = None, **_: object) -> int:
        self.parallel, self._limit = parallel, self.effective_n_jobs(n_jobs)
        return self._limit

    def start_call(self) -> None:
        # The state is taken here, since joblib submits most batches from callbacks on our threads.
        self._batches = Batches(Target("process"), self._limit, "joblib", _callers_site())

    def submit(self, func: Any, callback: Any = None) -> Future[Any]:
        future: Future[Any] = InterruptibleFuture()
        if callback is not None:
            future.add_done_callback(callback)
        if "numpy" in sys.modules and not self._batches.pool.backend.in_process:
            func.items = [
                (fn, [*map(_shared, args)], {key: _shared(value) for key, value in kwargs.items()})
                for fn, args, kwargs in func.items
            ]
        self._batches.add(func, future)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def retrieval_context(self) -> AbstractContextManager[None]:
        """A task gives up its slot while it waits. A generator may outlive it, and so cannot."""
        return nullcontext() if self.parallel.return_generator else slot_released(self._batches)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._batches.cancel()

    def terminate(self) -> None:
        self.reset_batch_stats()


class _Reopened:
    """Pickles as a view of the same file, as joblib's own back ends pass a memory map."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return _reduce_memmap(self._array)


def _shared(value: Any) -> Any:
    kind: Any = getattr(sys.modules["numpy"], "memmap", ())
    is_mapped = isinstance(value, kind) and value.filename
    return _Reopened(value) if is_mapped and _reduce_memmap else value


def _callers_site() -> Site:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__package__") == "joblib":
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


register_parallel_backend("towline", TowlineBackend)
