"""`Runtime`: named pools with one life cycle, the default runtime, and the interpreter's exit."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import Context, ContextVar
from time import monotonic
from types import TracebackType
from typing import Any, Self, TypeVar, TypeVarTuple

from towline.executors.core import background
from towline.executors.core.call import Call
from towline.executors.core.current import here
from towline.executors.core.options import Options, check_callable, seconds
from towline.executors.pool import CLOSED, Pool, ShutDown, everywhere
from towline.executors.core.task import Task, report_unseen
from towline.executors.loops import running
from towline.executors.threads import ThreadPool
from towline.guards.context import back_channel, carriers
from towline.guards.errors import log
from towline.inspection import TaskInfo, roll_call, survey

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_BUILT_IN = ("thread", "process", "cuda")
_GRACE = 1.0  # seconds for cancelled work to end, before its worker is killed or left behind


class Runtime:
    """The pools that `on=` names. Inside its `with` block it is the process's current runtime."""

    def __init__(
        self, pools: Mapping[str, Pool] | None = None, *, drain_timeout: float | None = 30
    ) -> None:
        if not isinstance(pools, Mapping | None):
            raise TypeError(f"pools must map names to pools, like {{'thread': {pools!r}}}")
        self._pools = dict(pools or {})
        for name, pool in self._pools.items():
            if not isinstance(name, str) or not isinstance(pool, Pool):
                raise TypeError(f"pools must map names to towline's pools, not {name!r}: {pool!r}")
            pool._label = name
        self._drain_timeout = seconds("drain_timeout", drain_timeout)
        self._entered = False
        self._draining = False
        self._on_pool: tuple[Callable[[Pool], object], ...] = ()

    def stats(self) -> dict[str, dict[str, int]]:
        """For each pool, counts of its workers and of its tasks in each state."""
        return {name: pool._stats() for name, pool in self._pools.copy().items()}

    def tasks(self) -> list[TaskInfo]:
        """The unfinished tasks, oldest first: name, pool, state, age, site and debug info."""
        return survey(self._pools.copy().values())

    def _for_each_pool(self, action: Callable[[Pool], object]) -> None:
        """Call `action`, at least once, on every pool that this runtime has or goes on to make."""
        if action not in self._on_pool:
            self._on_pool += (action,)
        for pool in self._pools.copy().values():
            action(pool)

    def _make(self, name: object) -> Pool:
        """A built-in pool that the user did not provide."""
        pool: Pool
        if name == "thread":
            pool = ThreadPool()
        elif name == "process":
            if back_channel.current():
                return self._pools.get("thread") or self._make("thread")
            from towline.executors.process.pool import ProcessPool

            pool = ProcessPool()
        elif name == "cuda":
            return self._make_cuda()
        else:
            known = ", ".join(map(repr, dict.fromkeys([*_BUILT_IN, *self._pools])))
            raise ValueError(f"unknown pool {name!r}: `on` must be a pool, or one of {known}")
        return self._adopt(name, pool)

    def _make_cuda(self) -> Pool:
        from towline.executors.cuda.pool import DevicePool

        pool = DevicePool()

        def forget() -> None:
            if self._pools.get("cuda") is pool:
                del self._pools["cuda"]
            pool.shutdown(wait=False)

        pool._driver.when_gone.append(forget)  # the next simulation has other devices
        return self._adopt("cuda", pool)

    def _adopt(self, name: str, pool: Pool) -> Pool:
        pool._label = name
        pool = self._pools.setdefault(name, pool)
        for action in self._on_pool:
            action(pool)
        if self._draining:
            pool._drain()
        return pool

    def _start(self) -> None:
        try:
            for pool in list(self._pools.values()):
                if pool._phase == CLOSED:
                    raise pool._closed()
                pool._start()
        except BaseException:
            drain(self._pools.values, 0, quietly=True)
            raise

    def _claim(self) -> None:
        if self._entered:
            raise ShutDown("a Runtime can be entered only once; make a new one")
        self._entered = True

    def _finish(self, hurry: bool) -> None:
        self._draining = True
        try:
            drain(self._pools.values, 0 if hurry else self._drain_timeout, quietly=hurry)
        finally:
            _make_current(self, False)

    def __enter__(self) -> Self:
        self._claim()
        self._start()
        _make_current(self, True)
        _enclosing.set((*_enclosing.get(), self))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._leave_context()
        self._finish(_is_interrupt(error))

    def _leave_context(self) -> None:
        _enclosing.set(tuple(other for other in _enclosing.get() if other is not self))

    async def __aenter__(self) -> Self:
        self._claim()
        try:
            await _off_loop(self._start)
        except BaseException:
            await _off_loop(self._finish, True)
            raise
        _make_current(self, True)
        _enclosing.set((*_enclosing.get(), self))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._draining = True
        self._leave_context()
        await _off_loop(self._finish, _is_interrupt(error))


def _is_interrupt(error: BaseException | None) -> bool:
    """Ctrl-C or a cancellation: nobody wants the unfinished work."""
    return not isinstance(error, Exception | SystemExit | None)


def _off_loop(fn: Callable[..., None], *args: object) -> Task[None]:
    """Run a blocking step on a helper thread. It runs to its end even if the awaiter gives up."""
    options = Options(on_cancel="wait", name="Runtime")
    site = sys._getframe(1).f_code, sys._getframe(1).f_lasti
    begun = threading.Event()

    def step() -> None:
        begun.set()
        fn(*args)

    call: Call[None] = Call(background.errands, step, (), {}, (Context(), ()), options, site)
    background.errands._submit(call)
    begun.wait()  # a call that is still queued would be dropped by a cancellation
    return call


@running.stalls
def drain(pools: Callable[[], Iterable[Pool]], timeout: float | None, quietly: bool) -> None:
    """Stop admission, wait for the work that got in, cancel what is left, and stop the workers."""
    try:
        for pool in list(pools()):
            pool._drain()
        _wait_for(pools, timeout, lambda pool: all(task.done() for task in pool._unfinished()))
    finally:
        try:
            left = [] if quietly else survey(list(pools()))
            _cancel_all(pools)
            if left := [info for info in left if info.state != "stopping"]:
                text = "shutdown cancelled %d unfinished tasks:\n%s"
                log().warning(text, len(left), roll_call(left))
            _wait_for(pools, _GRACE, Pool._is_empty)
        finally:
            for pool in list(pools()):
                pool._close()
            _cancel_all(pools)  # subtasks launched since, which no worker would ever take
            deaf = [] if quietly else survey(list(pools()))
            for pool in list(pools()):
                pool._join(_GRACE if pool._is_empty() else 0)
                for task in reversed(pool._unfinished()):
                    task._abandon()
            if deaf:
                log().warning(
                    "shutdown gave up on %d tasks that went on running after their cancellation; "
                    "have long work call towline.checkpoint():\n%s",
                    len(deaf),
                    roll_call(deaf),
                )


def _cancel_all(pools: Callable[[], Iterable[Pool]]) -> None:
    left = [task for pool in list(pools()) for task in pool._unfinished() if not task.done()]
    for task in reversed(left):  # the queued ones first, so that none starts in between
        task.cancel()


def _wait_for(
    pools: Callable[[], Iterable[Pool]], timeout: float | None, test: Callable[[Pool], bool]
) -> None:
    deadline = None if timeout is None else monotonic() + timeout
    # Round and round, since one pool's tasks may give work to another.
    while busy := next((pool for pool in list(pools()) if not test(pool)), None):
        # An abandoned task ends with no notice to the pool, hence the short waits.
        limit = monotonic() + 0.1
        busy._changed.block_until(
            busy._is_empty, limit if deadline is None else min(limit, deadline)
        )
        if deadline is not None and monotonic() >= deadline:
            return


_default = Runtime()
_stack: list[Runtime] = []
_stack_lock = threading.RLock()
current = _default
# While several are open, a launch inside one's block goes to that one. `quick` is then empty.
_enclosing: ContextVar[tuple[Runtime, ...]] = ContextVar("towline.runtime", default=())
carriers.never_exported.add(_enclosing)
quick = current._pools
# True from the start if an exit handler is the first user: one registered then is never called.
exiting = (
    threading.current_thread() is threading.main_thread() and not threading.main_thread().is_alive()
)


def _make_current(runtime: Runtime, entering: bool) -> None:
    global current, quick
    with _stack_lock:
        if entering:
            _stack.append(runtime)
        elif runtime in _stack:
            _stack.remove(runtime)
        current = _stack[-1] if _stack else _default
        quick = current._pools if len(_stack) < 2 else {}


def here_and_now() -> Runtime:
    return next((runtime for runtime in reversed(_enclosing.get()) if runtime in _stack), current)


def pool_for(on: str | Pool) -> Pool:
    if exiting and sys.is_finalizing():  # a new thread would never run
        raise ShutDown("the interpreter is shutting down; launch from an `atexit` handler instead")
    if isinstance(on, str):
        runtime = here_and_now()
        return runtime._pools.get(on) or runtime._make(on)
    if not isinstance(on, Pool):
        raise TypeError(f"`on` must be a pool's name or one of towline's pools, not {on!r}")
    return on


def finish_late(task: Task[Any]) -> None:
    """A task launched after the last drain, by another exit handler, has to finish at once."""
    if here.job is None and not task.done():
        try:
            task._block(_default._drain_timeout)
        except TimeoutError:
            task.cancel()


@atexit.register
def _at_exit() -> None:
    global _default, current, quick, exiting
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    current._draining = True
    try:
        if not interrupted and hasattr(sys, "last_value"):  # after a traceback, it looks hung
            left = sum(not task.done() for pool in everywhere for task in pool._unfinished())
            if left:
                log().warning("waiting for %d unfinished tasks; Ctrl-C cancels them", left)
        drain(
            lambda: [pool for pool in everywhere if not isinstance(pool, background.Helpers)],
            0 if interrupted else current._drain_timeout,
            quietly=interrupted,
        )
        # Workers' log records may still be on their way to a slow handler.
        patience = _GRACE if interrupted else max(current._drain_timeout or 0, _GRACE)
        background.errands._changed.block_until(
            background.errands._is_empty, monotonic() + patience
        )
    finally:
        _stack.clear()
        current = _default = Runtime()
        quick, exiting = {}, True
        report_unseen()


def run(main: Callable[[*Ts], Awaitable[T]], /, *args: *Ts) -> T:
    """Run `main(*args)` on uvloop, inside a new `Runtime`."""
    import anyio

    check_callable(main, "main")

    async def inside() -> T:
        async with Runtime():
            return await main(*args)

    return anyio.run(inside, backend_options={"use_uvloop": True})
