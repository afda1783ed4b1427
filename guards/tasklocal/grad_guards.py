"""Grad modes that belong to a task. They are torch's own, once torch is loaded."""

from __future__ import annotations

from towline.guards.context.carriers import Undo
from towline.guards.context.snapshot import active_carriers
from towline.guards.tasklocal import grad_mode
from towline.guards.tasklocal.grad_mode import GRAD, INFERENCE
from towline.guards.tasklocal.guard import Guard
from towline.guards.tasklocal.holds import Hold


class _GradGuard(Guard):
    _keep: int
    _add: int

    def take_effect(self, undos: list[Undo]) -> None:
        mode = grad_mode.activate()
        hold = Hold([mode])
        undos.append(hold.release)
        mode.set(mode.capture() & self._keep | self._add)
        hold.changed()


class no_grad(_GradGuard):
    """Switch gradients off for this task, as a `with` block or a decorator.

    Unlike with `torch.no_grad`, other tasks keep their gradients while this one awaits.

    Example:
        >>> with towline.no_grad():
        ...     towline.launch(towline.is_grad_enabled).result()
        False
    """

    _keep, _add = INFERENCE, 0


class enable_grad(_GradGuard):
    """Switch gradients on for this task, as a `with` block or a decorator.

    Example:
        >>> with towline.no_grad(), towline.enable_grad():
        ...     towline.is_grad_enabled()
        True
    """

    _keep, _add = INFERENCE, GRAD


class inference_mode(_GradGuard):
    """Enter torch's inference mode for this task, as a `with` block or a decorator.

    Example:
        >>> with towline.inference_mode():
        ...     towline.is_grad_enabled()
        False
    """

    _keep, _add = 0, INFERENCE


def is_grad_enabled() -> bool:
    """Ask whether gradients are on. This works without torch, and never imports it.

    Returns:
        torch's own answer once torch is imported, and until then that of towline's guards.

    Example:
        >>> towline.is_grad_enabled()
        True
    """
    active_carriers()  # in case torch has just been imported
    return bool(grad_mode.mode.capture() & GRAD)
