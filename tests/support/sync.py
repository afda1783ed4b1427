"""Meeting points that work alike between threads and between processes."""

import gc
import sysconfig
import threading
import time
from pathlib import Path

# Only a failing test waits this long: it turns a hang into an error.
PATIENCE = 20
POLL = 0.002

# Without a GIL, the main thread frees a `Thread` that has ended, and Python drops a Ctrl-C that
# lands in that finalizer. Scripts press Ctrl-C from a thread that has waited at a gate.
_kept_threads = set()


def until(condition):
    """Block until `condition()` is true, and return its value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {condition}")
        time.sleep(POLL)
    return value


def until_freed(condition):
    """`until`, for a condition on weak references. A cycle makes it fail, if there is a GIL."""
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        return until(condition)
    # Without one, an object whose thread sleeps is freed only by a collection.
    return until(lambda: condition() or (gc.collect(), condition())[1])


async def async_until(condition):
    """`until`, on any event loop."""
    import anyio

    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {condition}")
        await anyio.sleep(POLL)
    return value


class Gate:
    """A journal and a latch, kept in files so that a pickled copy is the same gate.

    Work calls `mark`, `hold` or `meet`. The test calls `reached` and `open`, and reads `marks`.
    """

    def __init__(self, folder):
        self._journal = Path(folder, "journal")
        self._latch = Path(folder, "open")
        self._journal.touch()

    @property
    def marks(self):
        """The labels written so far, as strings, in order."""
        return self._journal.read_text().split("\n")[:-1]

    def mark(self, label="mark"):
        with self._journal.open("ab", buffering=0) as journal:
            journal.write(f"{label}\n".encode())
        return label

    def hold(self, label="held"):
        """Mark, then block until the gate opens, deaf to cancellation."""
        self.mark(label)
        until(self.is_open)
        return label

    def meet(self, parties, label="met"):
        """Mark, then block until `parties` marks are there: a barrier."""
        self.mark(label)
        self.reached(parties)
        return label

    def reached(self, count=1):
        _kept_threads.add(threading.current_thread())
        return until(lambda: len(self.marks) >= count)

    async def async_reached(self, count=1):
        return await async_until(lambda: len(self.marks) >= count)

    def open(self):
        self._latch.touch()

    def is_open(self):
        return self._latch.exists()
