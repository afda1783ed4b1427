"""The carrier of grad mode and inference mode: torch's own flags, or ours until torch is loaded."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from towline.guards.context import carriers, libraries
from towline.guards.context.carriers import Settable, Setter
from towline.guards.context.import_hooks import ImportWatcher
from towline.guards.locks import new_lock

GRAD, INFERENCE = 1, 2


class _Flags(threading.local):
    bits = GRAD


class GradMode(Settable):
    name = "torch.grad_mode"
    module = "torch"
    is_grad_mode = True
    blank = GRAD

    def __init__(self) -> None:
        self._own = _Flags()

    def capture(self) -> int:
        return self._own.bits

    def set(self, value: int) -> None:
        self._own.bits = value

    def delegate_to(self, capture: Callable[[], int], set: Callable[[int], None]) -> None:
        """From now on the flags are torch's. The thread that loaded it keeps its mode."""
        vars(self).update(capture=capture, set=set)
        if self._own.bits != GRAD:
            set(self._own.bits)

    def setters(self, value: Any) -> list[Setter]:
        # A mode other than the default must hold even in a worker that never imports torch.
        modules = ("torch",) if value == GRAD else ("torch", "towline")
        return [(module, _restore, (value,)) for module in modules]


mode = GradMode()
_lock = new_lock()


def activate() -> GradMode:
    """Start carrying the mode, even if torch comes only later."""
    if mode not in carriers.active:
        libraries.wake()
        with _lock:
            if mode not in carriers.active:
                carriers.activate(mode)
                if "torch" not in sys.modules:
                    ImportWatcher("torch".__eq__, libraries.wake).install()
    return mode


def _restore(value: int) -> tuple[GradMode, int]:
    return activate(), value
