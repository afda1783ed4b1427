"""`dask_get`: a scheduler for Dask's collections."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any

from towline.executors.core.options import optional_count
from towline.executors.core.outcome import site_of_caller
from towline.graph.nodes import Node, NodeSpec
from towline.graph.running import Run
from towline.graph.schedule import Schedule
from towline.graph.values import Values
from towline.guards.context.compatibility import OLDEST
from towline.pools import pool_for


def dask_get(graph: Any, keys: Any, *, num_workers: int | None = None, **ignored: Any) -> Any:
    """Compute a Dask graph on the thread pool, under the caller's state.

    Pass this function to Dask as `scheduler=`. It does not call Dask's diagnostics callbacks.

    Args:
        graph: A mapping of keys to tasks, or an object with `__dask_graph__`.
        keys: A key, or a list of keys, which may be nested.
        num_workers: The most tasks to run at once. The default is Dask's `num_workers` setting,
            or else the size given to the thread pool, or else the number of CPUs.
        **ignored: Options of other schedulers.

    Returns:
        The key's value, or nested tuples of the keys' values.

    Raises:
        KeyError: If a key is not in the graph.
        Exception: Whatever a task raises, with a note that names it.

    Example:
        >>> import dask
        >>> towline.dask_get({"a": -2, "b": (abs, "a")}, "b")
        2
    """
    try:
        import dask.config
        from dask._task_spec import convert_legacy_graph, cull
        from dask.order import order
    except ImportError as error:
        error.add_note(f"dask_get needs Dask {OLDEST['dask']} or later: install towline[dask]")
        raise

    wanted = list(_flat(keys))
    tasks = convert_legacy_graph(graph if isinstance(graph, Mapping) else graph.__dask_graph__())
    for key in wanted:
        if key not in tasks:
            raise KeyError(f"{key!r} is not a key of the Dask graph")
    tasks = cull(tasks, wanted)
    site = site_of_caller()
    nodes: dict[Hashable, NodeSpec] = {}
    # Dask's own order, which it has tuned to keep the memory of its collections low.
    for key in sorted(tasks, key=order(tasks).__getitem__):
        needs = tuple(tasks[key].dependencies)
        args = tuple([Node(nodes[other]) for other in needs])
        call = partial(_call, tasks[key], needs)
        node = nodes[key] = NodeSpec(None, call, args, {}, site, str(key))
        node.index = len(nodes) - 1
    schedule = Schedule(list(nodes.values()), [nodes[key] for key in wanted])
    runners = optional_count("num_workers", num_workers or dask.config.get("num_workers", None))
    runners = runners or pool_for("thread").parallelism()
    run = Run(lambda got: _nested(keys, iter(got)), site, runners=runners)
    task = run.launch_with(Values(schedule, {}))
    try:
        return task.result()
    finally:
        task.cancel()  # after Ctrl-C


def _call(task: Any, needs: tuple[Hashable, ...], *values: Any) -> Any:
    return task(dict(zip(needs, values, strict=True)))


def _flat(keys: Any) -> Iterator[Hashable]:
    if isinstance(keys, list):
        for member in keys:
            yield from _flat(member)
    else:
        yield keys


def _nested(keys: Any, values: Iterator[Any]) -> Any:
    return tuple(_nested(key, values) for key in keys) if isinstance(keys, list) else next(values)
