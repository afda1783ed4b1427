"""`Backend`: the part of a pool that differs from one kind of pool to the next."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from towline.executors.core.call import Call
from towline.executors.loops.interface import EventLoop
from towline.guards.context.snapshot import Snapshot

if TYPE_CHECKING:
    from towline.executors.core.stacks import Stack


class Activity(NamedTuple):
    """Where a call is running, if that is known, and since when."""

    worker: str | None
    began: float


class Batches(Protocol):
    """How a pool runs several items in one call, whose options say `is_batch`."""

    is_local: bool = False  # every item and result is passed as it is
    sent_as_is: frozenset[type]  # items that `pack` would leave as they are

    def runner(self, fn: Callable[[Any], Any]) -> Callable[..., Any]:
        """The function of such a call."""
        return fn

    def pack(self, item: object) -> tuple[object] | None:
        """In a tuple, the argument that stands for `item`. `None` if it needs a call of its own."""

    def unpack(self, packed: object) -> object:
        """The item again."""

    def open(self, result: object) -> tuple[Any, BaseException | None]:
        """One of a batch's earlier results. Only a tuple is not the result itself."""

    def split(self, call: Any, then: Callable[[list[Any]], object]) -> None:
        """Stop a batch after one more item, and call `then` with its results so far, if it can."""


class Backend(Protocol):
    """Gets a pool's queued calls run. The pool has done admission, and keeps the counts.

    Subclass this and write the first four methods. For each call, a backend does three things:

    1. `call = pool.queue.take()` claims the next call, or gives `None`.
    2. On a thread of this process, `outcome = call.run()` runs it under the caller's state. For
       another process, `executors/remote` packs the call and runs it there.
    3. `call.end(outcome)`, or `call.fail(error)` if it was lost. Every claimed call must be ended.

    Any method may be called on any thread, also from a signal handler, and also twice. Only those
    that say so may block. `tests/executors/test_backend.py` has a backend in twenty lines.
    """

    in_process: bool = True  # its tasks share this process's memory
    on_cluster: bool = False  # its workers are a round trip of milliseconds away
    on_loop: bool = False  # its tasks are tasks of the caller's event loop
    takes_reports: bool = False  # it can lose a call halfway, and so takes items' outcomes early
    places_calls: bool = False  # `place` is to be called for calls with no `device` too

    def submit(self, call: Call) -> None:
        """On the launching thread: add an admitted call to the pool's queue, and wake a worker."""

    def wake(self) -> None:
        """See to it that the queued calls get workers."""

    def running(self) -> Collection[Call]:
        """The calls that workers have begun and not ended."""

    def worker_count(self) -> int: ...

    # The life cycle.

    def start(self) -> None:
        """Start the workers now, and block until their initializers have run."""
        return None

    def stop(self) -> None:
        """The pool has closed: tell the workers to exit."""
        return None

    def join(self, timeout: float | None) -> None:
        """Wait for the workers to exit."""
        return None

    def retire_idle_workers(self) -> None:
        """Have the worker processes that are idle exit, and block until they have."""
        return None

    def after_fork(self) -> None:
        """In a forked child, which makes a new backend: close what this one has open."""
        return None

    def repair(self) -> None:
        """A launch was cut short, as by Ctrl-C."""
        self.wake()

    # Calls that are under way.

    def resubmit(self, call: Call) -> None:
        """Queue a call again for a retry, with the arguments that it had at its launch."""
        self.submit(call)

    def signal(self, call: Call) -> None:
        """A claimed call's flag has changed, as on a cancellation. Pass it on to the worker."""
        return None

    def recall(self, call: Call) -> None:
        """If a worker has not begun this call, unclaim it, for the caller to cancel."""
        return None

    def promote(self, call: Call) -> None:
        """A task that holds a thread is waiting for this queued call."""
        return None

    def expect_waiter(self, loop: EventLoop | None) -> bool:
        """See `TaskState.expect_waiter`. Only for calls in another process."""
        return False

    def poll(self, call: Call) -> None:
        return None

    def check_blocking(self) -> None:
        """Raise if this thread would keep the pool from working by blocking on it."""
        return None

    # What only some pools need.

    def check_function(self, fn: Callable[..., Any]) -> None:
        """Raise if the pool cannot run a loop's or a stream's function."""
        return None

    def place(self, call: Call) -> None:
        """Before admission: apply the call's `device` option. An error goes to the launcher."""
        from towline.guards.cuda.snapshots import with_device

        call.snapshot = with_device(call.snapshot, call.options.device)

    def is_disconnected(self) -> bool:
        """Whether it has lost its way to all its workers."""
        return False

    def device_for(self, item: object) -> int | None:
        """Where a call with this argument must run, so that calls for two share no batch."""
        return None

    def must_split(self, items: Any) -> bool:
        """Whether each of a loop's items must be a call, since they belong in different places."""
        return False

    def share(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """What to launch in place of a function that many calls use, so that it is sent once."""
        return fn

    def batches(self) -> Batches | None:
        """For a stream, if this pool saves time by running several items in one call."""
        return None

    def prepare_generator(self, call: Any) -> None:
        """Before `submit` of a `GeneratorCall`, whose `source` this may replace."""
        return None

    def item_preparer(self, call: Call) -> Callable[[Any], Any] | None:
        """On a thread that runs a generator: what to do to each item before the reader gets it."""
        return None

    def exported(self, snapshot: Snapshot) -> Snapshot:
        """The part of a caller's state that this pool would send."""
        return snapshot

    def process_state(self) -> Any:
        """For `Call.process_state`, in calls that are launched now but packed later."""
        return None

    def activities(self) -> dict[Call, Activity]:
        """For each of the calls in `running`."""
        return {call: Activity(None, call.started) for call in self.running()}

    def stacks(self, deadline: float) -> dict[Call, tuple[str | None, Stack]]:
        """Their stacks, each with its worker if only this can find that. It may block."""
        return {}

    def stats(self) -> dict[str, int]:
        """Further counts for `Runtime.stats`."""
        return {}
