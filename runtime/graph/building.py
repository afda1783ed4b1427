"""`TaskGraph`: built once, and run many times at once."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from towline import runtimes
from towline.executors.core.invoke import name_of
from towline.executors.core.options import OnCancel, Options, check_callable
from towline.executors.pool import Pool
from towline.executors.core.task import Site, Task
from towline.graph import drawing
from towline.graph.nodes import Node, Placement
from towline.graph.running import Run
from towline.graph.schedule import Schedule, depth_first
from towline.graph.streams import is_operator
from towline.parallel.progress import ProgressOption

_SCHEDULES = 16  # sets of outputs whose schedules are kept


class _Compiled(NamedTuple):
    schedule: Schedule
    has_operators: bool


def _caller() -> Site:
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


class TaskGraph:
    """Calls and the edges between them. A node refers only to earlier ones: no cycles."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._inputs: dict[str, Node] = {}
        self._compiled: dict[tuple[Node, ...], _Compiled] = {}
        self._lock = threading.RLock()

    def _own(self, nodes: Iterable[object], role: str) -> None:
        for node in nodes:
            if not isinstance(node, Node):
                raise TypeError(f"{role} must be nodes of the graph, not {type(node).__name__}")
            if node._graph is not self:
                raise ValueError(f"{node._describe()} belongs to another graph")

    def _append(self, node: Node) -> Node:
        self._own(node._inputs, "arguments")
        with self._lock:
            node._index = len(self._nodes)
            self._nodes.append(node)
        return node

    def input(self, name: str) -> Node:
        """A value that each run is given, as the keyword `name`."""
        if not isinstance(name, str) or not name or name == "progress":
            raise ValueError(f"an input needs a name other than 'progress', not {name!r}")
        with self._lock:
            if name in self._inputs:
                raise ValueError(f"the graph already has an input {name!r}; use its node again")
            node = self._inputs[name] = self._append(Node(self, None, (), {}, _caller(), name))
        return node

    def add(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
        """A node for `fn(*args, **kwargs)`: an operator, a plain function or an `async def`."""
        check_callable(fn)
        return self._append(Node(self, fn, args, kwargs, _caller()))

    def options(
        self,
        *,
        on: str | Pool | None = None,
        device: object = None,
        timeout: float | None = None,
        priority: float = 0,
        name: str | None = None,
        on_cancel: OnCancel = "wait",
        retries: int = 0,
        after: Iterable[Node] = (),
    ) -> Callable[..., Node]:
        """An `add` with `launch`'s options. Its nodes also wait for those in `after`."""
        earlier = (after,) if isinstance(after, Node) else tuple(after)
        self._own(earlier, "`after`")
        if not isinstance(on, str | None):
            runtimes.pool_for(on)
        given = device, timeout, priority, on_cancel, retries
        options = Options(
            device=device,
            timeout=timeout,
            priority=priority,
            name=name,
            on_cancel=on_cancel,
            retries=retries,
        )

        def add(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
            check_callable(fn)
            placement = None
            if on is not None or given != (None, None, 0, "wait", 0):
                placement = Placement(on, options.copy())
                placement.options.name = name or name_of(fn)
            return self._append(Node(self, fn, args, kwargs, _caller(), name, placement, earlier))

        return add

    def _compile(self, outputs: Node | Sequence[Node], inputs: dict[str, Any]) -> _Compiled:
        wanted = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
        self._own(wanted, "the outputs")
        key: Any = wanted
        compiled = self._compiled.get(key)
        if compiled is None:
            nodes = depth_first(key)
            compiled = _Compiled(
                Schedule(nodes, key),
                any(map(is_operator, {type(node._fn): node._fn for node in nodes}.values())),
            )
            kept = list(self._compiled.items())[1 - _SCHEDULES :]
            self._compiled = {**dict(kept), key: compiled}
        names = [compiled.schedule.nodes[index].name for index in compiled.schedule.inputs]
        if unknown := inputs.keys() - self._inputs.keys():
            known = ", ".join(map(repr, self._inputs)) or "none"
            raise TypeError(f"the graph has no input {min(unknown)!r}; its inputs are: {known}")
        if missing := [name for name in names if name not in inputs]:
            raise TypeError(f"the graph needs a value for {', '.join(map(repr, missing))}")
        return compiled

    def run(
        self, outputs: Node | Sequence[Node], /, *, progress: ProgressOption = False, **inputs: Any
    ) -> Task[Any]:
        """Start computing a node's value, or a list of nodes' values, under the current state."""
        schedule, has_operators = self._compile(outputs, inputs)
        for on in schedule.places:
            runtimes.pool_for(on)
        if has_operators:
            from towline.graph.checking import before_run

            before_run(schedule, inputs)
        shape: Any = itemgetter(0) if isinstance(outputs, Node) else list
        return Run(schedule, inputs, shape, _caller(), progress)._launch_now()

    def check(self, outputs: Node | Sequence[Node], /, **inputs: Any) -> Any:
        """The outputs as `MetaArray`s, by Meta and Composite kernels; else `None`."""
        from towline.graph.checking import UNKNOWN, infer

        schedule = self._compile(outputs, inputs).schedule
        values = infer(schedule, inputs, composites=True)
        results = [None if values[i] is UNKNOWN else values[i] for i in schedule.outputs]
        return results[0] if isinstance(outputs, Node) else results

    def to_mermaid(self) -> str:
        """The graph as a Mermaid flowchart."""
        return drawing.mermaid(self._nodes.copy())

    def to_svg(self) -> str:
        """The graph as a picture, which notebooks also show."""
        return drawing.svg(self._nodes.copy())

    def _repr_svg_(self) -> str | None:
        return self.to_svg() if len(self._nodes) <= drawing.MOST_DRAWN else None

    def __repr__(self) -> str:
        return f"<towline.TaskGraph of {len(self._nodes)} nodes>"
