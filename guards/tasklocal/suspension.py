"""Noticing when the asyncio task that is running now next suspends.

The task suspends when any coroutine on its stack yields. All of them are watched, since `throw`
resumes only the innermost, and the outer ones then see no event. Python 3.12 and later have
`sys.monitoring` for this. On 3.11 it takes the thread's trace hook or profile hook.
"""

from __future__ import annotations

import opcode
import sys
import threading
import weakref
from collections.abc import Callable
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_ITERABLE_COROUTINE
from types import CodeType, FrameType
from typing import Any

from towline.guards.errors import TowlineError
from towline.guards.locks import new_lock

_YIELD = opcode.opmap["YIELD_VALUE"]
# Where a frame stands while it runs what it awaits, after a `send` and after a `throw`.
_AWAITING = opcode.opmap["SEND"], _YIELD, opcode.opmap["RESUME"]
_ASYNC = CO_COROUTINE | CO_ASYNC_GENERATOR | CO_ITERABLE_COROUTINE


def _awaiting_frames(task: Any) -> list[FrameType]:
    """The running task's frames that yield to the event loop, outermost first."""
    root = getattr(task.get_coro(), "gi_frame", None)
    stack: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_flags & (_ASYNC | CO_GENERATOR):
            stack.append(frame)
        elif stack and frame.f_globals.get("__package__") == "asyncio":
            break  # beyond it are the frames of an eager task's parent
        frame = frame.f_back
    frames: list[FrameType] = []
    for frame in reversed(stack):
        # A plain generator yields to the loop only if it is awaited, as an `__await__` method is.
        is_awaited = frames and frame.f_back is frames[-1] and _is_awaiting(frames[-1])
        if frame.f_code.co_flags & _ASYNC or frame is root or is_awaited:
            frames.append(frame)
    return frames


def _is_awaiting(frame: FrameType) -> bool:
    code, offset = frame.f_code.co_code, frame.f_lasti
    while code[offset] == opcode.opmap["CACHE"]:
        offset -= 2
    return code[offset] in _AWAITING


def _is_await(value: object) -> bool:
    """An async generator's own `yield` goes to its consumer, not to the event loop."""
    return type(value).__name__ != "async_generator_wrapped_value"


if sys.version_info >= (3, 12):

    class _Watches(threading.local):
        def __init__(self) -> None:
            self.by_frame: dict[FrameType, Callable[[], object]] = {}
            self.by_root: dict[FrameType, Callable[[], object]] = {}

    _events = sys.monitoring.events
    _watches = _Watches()
    _lock = new_lock()
    _tools: list[int] = []

    def _on_yield(code: CodeType, offset: int, value: object) -> None:
        if (by_frame := _watches.by_frame) and _is_await(value):
            action = by_frame.get(sys._getframe(1))
            if action:
                action()

    def _on_return(code: CodeType, offset: int, value: object) -> None:
        if _watches.by_root and (action := _watches.by_root.get(sys._getframe(1))):
            action()  # the task is ending inside its guard

    def _tool() -> int:
        with _lock:
            # 0, 1, 2 and 5 are set aside for debuggers, coverage, profilers and optimisers.
            for tool in () if _tools else (4, 3, 5):
                if sys.monitoring.get_tool(tool) is None:
                    sys.monitoring.use_tool_id(tool, "towline")
                    sys.monitoring.register_callback(tool, _events.PY_YIELD, _on_yield)
                    sys.monitoring.register_callback(tool, _events.PY_RETURN, _on_return)
                    _tools.append(tool)
                    break
        if not _tools:
            raise TowlineError("guards need one of sys.monitoring's tool ids 3 to 5; all are taken")
        return _tools[0]

    def watch(task: Any, action: Callable[[], object]) -> Callable[[], object]:
        """Have `action` called at the suspension. It must call the function returned."""
        tool = _tools[0] if _tools else _tool()
        frames, by_frame, by_root = _awaiting_frames(task), _watches.by_frame, _watches.by_root
        by_root.update(dict.fromkeys(frames[:1], action))
        outer = {frame: by_frame[frame] for frame in frames if frame in by_frame}
        for frame in frames:
            # Events stay on: switching them makes the interpreter rebuild the code each time.
            before = sys.monitoring.get_local_events(tool, frame.f_code)
            events = before | _events.PY_YIELD | (_events.PY_RETURN if frame is frames[0] else 0)
            if events != before:
                sys.monitoring.set_local_events(tool, frame.f_code, events)
            by_frame[frame] = action

        def unwatch() -> None:
            for frame in frames:
                by_frame.pop(frame, None)
                by_root.pop(frame, None)
            by_frame.update(outer)

        return unwatch

else:

    class _Watch:
        """Uses the trace hook if it is free, else the profile hook, which a profiler lends."""

        def __init__(self, task: Any, action: Callable[[], object]) -> None:
            self._action, self._frames = action, _awaiting_frames(task)
            self._tracers: list[weakref.ref[Any]] = []
            self._is_profiling = False
            self._profiler: Any = None
            if sys.gettrace() is not None:
                self._use_profile_hook()
                return
            on_event = self._tracer(self._on_event)
            for frame in self._frames:
                frame.f_trace, frame.f_trace_lines = on_event, False
            # Frames' own trace functions are called only while there is a global one.
            sys.settrace(self._tracer(lambda frame, event, arg: None))

        def _tracer(self, function: Any) -> Any:
            """`function`, which is freed if a debugger or `sys.settrace` displaces it."""
            self._tracers.append(weakref.ref(function, self._use_profile_hook))
            return function

        def _use_profile_hook(self, _: object = None) -> None:
            if self._frames and not self._is_profiling:
                self._is_profiling, self._profiler = True, sys.getprofile()
                for frame in self._frames:
                    frame.f_trace_lines = True
                sys.setprofile(self._on_event)

        def _on_event(self, frame: FrameType, event: str, arg: object) -> None:
            if event == "return" and frame in self._frames and _is_await(arg):
                has_yielded = frame.f_code.co_code[frame.f_lasti] == _YIELD
                if has_yielded or frame is self._frames[0]:
                    self._action()

        def stop(self) -> None:
            frames, self._frames = self._frames, []
            tracers, self._tracers = [tracer() for tracer in self._tracers], []
            for frame in frames:
                frame.f_trace_lines = True
                if frame.f_trace in tracers:
                    frame.f_trace = None
            if sys.gettrace() in tracers:
                sys.settrace(None)
            if self._is_profiling and sys.getprofile() == self._on_event:
                sys.setprofile(self._profiler if callable(self._profiler) else None)
                if hasattr(self._profiler, "enable"):  # cProfile's hook is not a Python function
                    self._profiler.enable()

    def watch(task: Any, action: Callable[[], object]) -> Callable[[], object]:
        """Have `action` called at the suspension. It must call the function returned."""
        return _Watch(task, action).stop
