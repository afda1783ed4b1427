"""Ctrl-C: the one way in which towline copes with an exception that can strike at any line.

A signal handler, such as the one that raises `KeyboardInterrupt`, runs on the main thread at almost
any point. We do not install a handler to defer it, since the signals belong to the application.
Three rules keep the state whole instead:

1. The main thread takes no slot: worker threads take their own, and a launch only wakes them. It
   does take locks, but those know their owner, so the code that is cut short can release them.
2. A transition of a task is made under a lock, with no call in it. Python runs signal handlers
   only at calls and backward jumps, so a transition is made entirely or not at all.
3. All that follows a transition can be done twice. So code that is cut short passes a repair to
   `recover`, and that does the rest again on a thread which gets no signals.

The same repair serves after a `MemoryError` or a bug.
"""

from __future__ import annotations

from towline.executors.core import background
from towline.executors.loops.interface import Action


def recover(repair: Action) -> None:
    """Call this in an `except BaseException:` block, and then raise again."""
    background.submit(repair)
