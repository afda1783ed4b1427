"""`TaskGraph`: built once, and run many times at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

from towline import pools
from towline.executors.core.invoke import name_of
from towline.executors.core.options import OnCancel, Options, RetryOn, check_callable
from towline.executors.core.outcome import Site, is_awaited, site_of_caller
from towline.executors.core.task import Task
from towline.executors.loops.running import running_loop
from towline.executors.pool import Pool
from towline.graph import drawing
from towline.graph.nodes import Node, NodeSpec, Placement, is_operator, spec_of
from towline.graph.running import Run
from towline.graph.schedule import Schedule, depth_first
from towline.graph.values import Values
from towline.guards.locks import new_lock
from towline.parallel.progress import ProgressOption

_SCHEDULES = 16  # sets of outputs whose schedules are kept
_LARGE = 5000  # nodes, whose schedule takes about 15 ms to make

Key = tuple[NodeSpec, ...]  # the outputs


def _foreign(spec: NodeSpec) -> ValueError:
    return ValueError(f"{spec.describe()} belongs to another graph")


class TaskGraph:
    """Calls and the edges between them, built once and run many times, also at the same time.

    A node can refer only to nodes that were added before it, so a graph has no cycles.

    Example:
        >>> graph = towline.TaskGraph()
        >>> x = graph.input("x")
        >>> extremes = [graph.add(min, x), graph.add(max, x)]
        >>> graph.run(graph.add(sum, extremes), x=[3, 1, 2]).result()
        4
    """

    def __init__(self) -> None:
        self._nodes: list[NodeSpec] = []
        self._inputs: dict[str, Node] = {}
        self._schedules: dict[Key, Schedule] = {}
        self._places: set[str | Pool] = set()  # the pools that its nodes name
        self._has_operators = False
        self._scheduling = new_lock()
        self._lock = new_lock()  # guards `_nodes` and `_inputs`

    def _specs(self, nodes: Iterable[object], role: str) -> tuple[NodeSpec, ...]:
        specs = []
        for node in nodes:
            if not isinstance(node, Node):
                raise TypeError(f"{role} must be nodes of the graph, not {type(node).__name__}")
            specs.append(spec := spec_of(node))
            if spec.graph is not self:
                raise _foreign(spec)
        return tuple(specs)

    def _append(self, spec: NodeSpec) -> Node:
        for other in spec.inputs:
            if other.graph is not self:
                raise _foreign(other)
        with self._lock:
            spec.index = len(self._nodes)
            self._nodes.append(spec)
        if spec.placement and spec.placement.on:
            self._places.add(spec.placement.on)
        if is_operator(spec.fn):
            self._has_operators = True
        return Node(spec)

    def input(self, name: str) -> Node:
        """Add a node whose value is given to each run.

        Args:
            name: The keyword by which `run` takes the value.

        Raises:
            ValueError: If the name is empty, is `"progress"`, or is already an input.

        Example:
            >>> graph = towline.TaskGraph()
            >>> graph.run(graph.input("x"), x=5).result()
            5
        """
        if not isinstance(name, str) or not name or name == "progress":
            raise ValueError(f"an input needs a name other than 'progress', not {name!r}")
        with self._lock:
            if name in self._inputs:
                raise ValueError(f"the graph already has an input {name!r}; use its node again")
            node = self._inputs[name] = self._append(
                NodeSpec(self, None, (), {}, site_of_caller(), name)
            )
        return node

    def add(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
        """Add a node for the call `fn(*args, **kwargs)`.

        Args:
            fn: An operator, a plain function or an `async def`.
            *args: Its arguments. Each node among them, also inside a list, tuple or dict, is
                replaced by its value when the graph runs.
            **kwargs: Its keyword arguments, which may hold nodes too.

        Raises:
            TypeError: If `fn` is not callable, or a set or deque holds a node.
            ValueError: If a node belongs to another graph.

        Example:
            >>> graph = towline.TaskGraph()
            >>> graph.run(graph.add(pow, graph.add(abs, -3), 2)).result()
            9
        """
        check_callable(fn)
        return self._append(NodeSpec(self, fn, args, kwargs, site_of_caller()))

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
        retry_on: RetryOn | None = None,
        backoff: float = 0,
        after: Iterable[Node] = (),
    ) -> Callable[..., Node]:
        """Return a function like `add`, whose nodes have these options.

        Args:
            on: A pool, or its name. By default an operator with CUDA arguments or a `device` runs
                on `"cuda"`, and anything else on `"thread"`.
            device: The CUDA device to run on.
            timeout: Seconds from when the node is ready until it fails with `TimeoutError`.
            priority: Among queued tasks, the one with the higher priority starts first.
            name: The node's name in errors, profiles and drawings.
            on_cancel: As for `launch`, but the default is `"wait"`.
            retries: How many times the node runs again if its worker crashes.
            retry_on: Errors of the function that are retried too, as for `launch`.
            backoff: Seconds before the first retry, as for `launch`.
            after: Nodes that must finish first, although their values are not passed.

        Raises:
            TypeError: If an option has the wrong type.
            ValueError: If an option is out of range, or `after` has a node of another graph.

        Example:
            >>> graph = towline.TaskGraph()
            >>> first = graph.add(print, "first")
            >>> graph.run(graph.options(after=[first])(print, "second")).result()
            first
            second
        """
        earlier = self._specs((after,) if isinstance(after, Node) else after, "`after`")
        if not isinstance(on, str | None):
            pools.pool_for(on)
        given = device, timeout, priority, on_cancel, retries
        options = Options(
            device=device,
            timeout=timeout,
            priority=priority,
            name=name,
            on_cancel=on_cancel,
            retries=retries,
            retry_on=retry_on,
            backoff=backoff,
        )

        def add(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
            check_callable(fn)
            placement = None
            if on is not None or given != (None, None, 0, "wait", 0):
                placement = Placement(on, options.replace(name=name or name_of(fn)))
            spec = NodeSpec(self, fn, args, kwargs, site_of_caller(), name, placement, earlier)
            return self._append(spec)

        return add

    def _key(self, outputs: Node | Sequence[Node]) -> Key:
        wanted = outputs if isinstance(outputs, list | tuple) else (outputs,)
        return self._specs(wanted, "the outputs")

    def _schedule(self, key: Key, inputs: dict[str, Any]) -> Schedule:
        if (schedule := self._schedules.get(key)) is None:
            # First runs that come together share the work, if there is much of it.
            with self._scheduling if len(self._nodes) > _LARGE else nullcontext():
                schedule = self._schedules.get(key) or Schedule(depth_first(key), key)
                kept = list(self._schedules.items())[1 - _SCHEDULES :]
                self._schedules = {**dict(kept), key: schedule}
        names = [schedule.nodes[index].name for index in schedule.inputs]
        if unknown := inputs.keys() - self._inputs.keys():
            known = ", ".join(map(repr, self._inputs)) or "none"
            raise TypeError(f"the graph has no input {min(unknown)!r}; its inputs are: {known}")
        if missing := [name for name in names if name not in inputs]:
            raise TypeError(f"the graph needs a value for {', '.join(map(repr, missing))}")
        return schedule

    def run(
        self, outputs: Node | Sequence[Node], /, *, progress: ProgressOption = False, **inputs: Any
    ) -> Task[Any]:
        """Start the nodes that `outputs` need, under the caller's state.

        If a node fails, the rest are cancelled, and the task fails with that node's error.

        Args:
            outputs: A node, or a list of nodes.
            progress: `True` for a progress bar, or a function that takes `(done, total)`.
            **inputs: A value for each input that the outputs need.

        Returns:
            A `Task` of the node's value, or of a list of the nodes' values.

        Raises:
            TypeError: If an input is missing or unknown, or an output is not a node.
            ValueError: If an output belongs to another graph, or a node names an unknown pool.
            Exception: Whatever an operator's `Meta` kernel raises for these inputs' shapes.

        Example:
            >>> graph = towline.TaskGraph()
            >>> x = graph.input("x")
            >>> graph.run([x, graph.add(abs, x)], x=-2).result()
            [-2, 2]
        """
        key, site = self._key(outputs), site_of_caller()
        shape: Any = itemgetter(0) if isinstance(outputs, Node) else list
        is_slow = len(self._nodes) > _LARGE and key not in self._schedules
        if is_slow and running_loop() and self._can_prepare_later(inputs, site):
            run = Run(shape, site, self._places.copy(), progress)
            return run.launch_after(partial(self._prepare, key, inputs))
        values = self._prepare(key, inputs)
        return Run(shape, site, values.schedule.places, progress).launch_with(values)

    def _prepare(self, key: Key, inputs: dict[str, Any]) -> Values:
        schedule = self._schedule(key, inputs)
        for on in schedule.places:
            pools.pool_for(on)
        if schedule.has_operators:
            from towline.graph.checking import before_run

            before_run(schedule, inputs)
        return Values(schedule, inputs)

    def _can_prepare_later(self, inputs: dict[str, Any], site: Site) -> bool:
        """`run` raises its errors itself. So there must be none, or no way for a caller to tell."""
        try:
            for on in self._places.copy():
                pools.pool_for(on)
        except ValueError:
            return False
        is_sure = inputs.keys() == self._inputs.keys() and not self._has_operators
        return is_sure or is_awaited(site)

    def check(self, outputs: Node | Sequence[Node], /, **inputs: Any) -> Any:
        """Work out the outputs' shapes with `Meta` and `Composite` kernels, running no node.

        Args:
            outputs: A node, or a list of nodes.
            **inputs: A value for each input that is needed. A `MetaArray` can stand for an array.

        Returns:
            A `MetaArray` for each output, or `None` if it needs a node with neither kernel.

        Raises:
            TypeError: If an input is missing or unknown, or an output is not a node.
            ValueError: If an output belongs to another graph.
            Exception: Whatever a kernel raises, with a note that names the node.

        Example:
            >>> import numpy as np
            >>> from towline.kernels import DispatchKey, MetaArray, define_op
            >>> flip = define_op(lambda x: ...)
            >>> _ = flip.impl(DispatchKey.Meta, lambda x: MetaArray(x.shape[::-1], x.dtype))
            >>> graph = towline.TaskGraph()
            >>> graph.check(graph.add(flip, graph.input("x")), x=MetaArray(("n", 3), np.float64))
            MetaArray((3, n), float64)
        """
        from towline.graph.checking import UNKNOWN, infer

        schedule = self._schedule(self._key(outputs), inputs)
        values = infer(schedule, inputs, composites=True)
        results = [None if values[i] is UNKNOWN else values[i] for i in schedule.outputs]
        return results[0] if isinstance(outputs, Node) else results

    def to_mermaid(self) -> str:
        """Return the graph as the text of a Mermaid flowchart.

        Example:
            >>> graph = towline.TaskGraph()
            >>> _ = graph.add(abs, graph.input("x"))
            >>> graph.to_mermaid().splitlines()
            ['flowchart TD', '    n0(["x"])', '    n1["abs"]', '    n0 --> n1']
        """
        return drawing.mermaid(self._nodes.copy())

    def to_svg(self) -> str:
        """Return the graph as the text of an SVG picture, which is also what notebooks show.

        Raises:
            ValueError: If the graph has more than 500 nodes.

        Example:
            >>> towline.TaskGraph().to_svg()[:4]
            '<svg'
        """
        return drawing.svg(self._nodes.copy())

    def _repr_svg_(self) -> str | None:
        return self.to_svg() if len(self._nodes) <= drawing.MOST_DRAWN else None

    def __repr__(self) -> str:
        return f"<towline.TaskGraph of {len(self._nodes)} nodes>"
