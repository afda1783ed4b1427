"""Noticing when the asyncio task that is running now next suspends.

The task suspends when any coroutine on its stack yields. All of them are watched, since `throw`
resumes only the innermost, and the outer ones then see no event.
"""

from __future__ import annotations

import opcode
import sys
import threading
from collections.abc import Callable
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from types import CodeType, FrameType
from typing import Any

from towline.guards.errors import TowlineError

_YIELD = opcode.opmap["YIELD_VALUE"]


def _coroutine_frames() -> list[FrameType]:
    """The running task's. An eager task's end at the asyncio function that started it."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
            frames.append(frame)
        elif frames and frame.f_globals.get("__package__") == "asyncio":
            break
        frame = frame.f_back
    return frames


def _is_await(value: object) -> bool:
    """An async generator's own `yield` goes to its consumer, not to the event loop."""
    return type(value).__name__ != "async_generator_wrapped_value"


if sys.version_info >= (3, 12):

    class _Watches(threading.local):
        def __init__(self) -> None:
            self.by_frame: dict[FrameType, Callable[[], object]] = {}

    _events = sys.monitoring.events
    _watches = _Watches()
    _lock = threading.Lock()
    _tools: list[int] = []

    def _on_yield(code: CodeType, offset: int, value: object) -> None:
        if (by_frame := _watches.by_frame) and _is_await(value):
            action = by_frame.get(sys._getframe(1))
            if action:
                action()

    def _on_return(code: CodeType, offset: int, value: object) -> None:
        if _watches.by_frame and _coroutine_frames() == [frame := sys._getframe(1)]:
            _watches.by_frame.get(frame, int)()  # the task is ending inside its guard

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

    def watch(action: Callable[[], object]) -> Callable[[], object]:
        """Have `action` called at the suspension. It must call the function returned."""
        tool = _tools[0] if _tools else _tool()
        frames, by_frame = _coroutine_frames(), _watches.by_frame
        outer = {frame: by_frame[frame] for frame in frames if frame in by_frame}
        for frame in frames:
            # Events stay on: switching them makes the interpreter rebuild the code each time.
            before = sys.monitoring.get_local_events(tool, frame.f_code)
            events = before | _events.PY_YIELD | (_events.PY_RETURN if frame is frames[-1] else 0)
            if events != before:
                sys.monitoring.set_local_events(tool, frame.f_code, events)
            by_frame[frame] = action

        def unwatch() -> None:
            for frame in frames:
                by_frame.pop(frame, None)
            by_frame.update(outer)

        return unwatch

else:

    def _no_tracing(frame: FrameType, event: str, arg: object) -> None:
        """The global trace function, without which frames' own are not called."""

    class _Watch:
        """Uses the trace hook if it is free, else the profile hook, which a profiler lends."""

        def __init__(self, action: Callable[[], object]) -> None:
            self.action = action
            self.frames = _coroutine_frames()
            self.over = False
            self.profiling = False
            self.profiler: Any = None
            if sys.gettrace() is not None:
                self.use_profile_hook()
                return
            tracer = _Tracer(self)
            for frame in self.frames:
                frame.f_trace, frame.f_trace_lines = tracer, False
            sys.settrace(_no_tracing)

        def use_profile_hook(self) -> None:
            self.profiling, self.profiler = True, sys.getprofile()
            for frame in self.frames:
                frame.f_trace_lines = True
            sys.setprofile(self.event)

        def event(self, frame: FrameType, event: str, arg: object) -> None:
            if event == "return" and frame in self.frames and _is_await(arg):
                yielded = frame.f_code.co_code[frame.f_lasti] == _YIELD
                if yielded or frame is self.frames[-1]:
                    self.action()

        def stop(self) -> None:
            self.over = True
            for frame in self.frames:
                frame.f_trace_lines = True
                if isinstance(frame.f_trace, _Tracer):
                    frame.f_trace = None
            self.frames = []
            if sys.gettrace() is _no_tracing:
                sys.settrace(None)
            if self.profiling and sys.getprofile() == self.event:
                sys.setprofile(self.profiler if callable(self.profiler) else None)
                if hasattr(self.profiler, "enable"):  # cProfile's hook is not a Python function
                    self.profiler.enable()

    class _Tracer:
        def __init__(self, watch: _Watch) -> None:
            self.watch = watch

        def __call__(self, frame: FrameType, event: str, arg: object) -> None:
            self.watch.event(frame, event, arg)

        def __del__(self) -> None:
            if self.watch.frames and not self.watch.over:  # a debugger has taken the frames
                self.watch.use_profile_hook()

    def watch(action: Callable[[], object]) -> Callable[[], object]:
        """Have `action` called at the suspension. It must call the function returned."""
        return _Watch(action).stop
