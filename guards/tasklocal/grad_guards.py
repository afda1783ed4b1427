"""Grad modes that belong to a task. They are torch's own, once torch is loaded."""

from __future__ import annotations

from towline.guards.context.snapshot import active_carriers
from towline.guards.tasklocal import grad_mode
from towline.guards.tasklocal.grad_mode import GRAD, INFERENCE
from towline.guards.tasklocal.guard import Scope


class _GradScope(Scope):
    _keep: int
    _add: int

    def _act(self) -> None:
        mode = grad_mode.activate()
        hold = self._hold(mode)
        mode.set(mode.capture() & self._keep | self._add)
        hold.changed()


class no_grad(_GradScope):
    """Like `torch.no_grad`, but other tasks keep their gradients while this one awaits."""

    _keep, _add = INFERENCE, 0


class enable_grad(_GradScope):
    """Like `torch.enable_grad`, for this task alone."""

    _keep, _add = INFERENCE, GRAD


class inference_mode(_GradScope):
    """Like `torch.inference_mode`, for this task alone."""

    _keep, _add = 0, INFERENCE


def is_grad_enabled() -> bool:
    active_carriers()  # in case torch has just been loaded
    return bool(grad_mode.mode.capture() & GRAD)
