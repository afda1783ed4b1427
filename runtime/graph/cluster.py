"""A run's nodes on a cluster: values that only such nodes read stay there, or are sent once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from towline.graph.running import Run


class Cluster:
    def __init__(self, run: Run) -> None:
        self._schedule, self._values = run._schedule, run._values
        self._pool_named = run._pool_named
        self._outputs = set(self._schedule.outputs)
        self._uploads: dict[tuple[int, int], Any] = {}

    def _readers(self, index: int, pool: Any) -> list[bool]:
        """For each node that reads a value, whether it runs on `pool`."""
        nodes, reads = self._schedule.nodes, self._schedule.reads
        places = [nodes[i].placement for i in self._schedule.followers[index] if index in reads[i]]
        return [bool(p and p.on and self._pool_named(p.on) is pool) for p in places]

    def prepare(self, index: int, pool: Any) -> tuple[tuple[Any, ...], dict[str, Any], object]:
        """A node's arguments, and its ticket."""

        def value_of(node: Any) -> Any:
            source = self._schedule.position[node]
            if (source, id(pool)) not in self._uploads:
                if sum(self._readers(source, pool)) < 2:
                    return self._values[source]
                self._uploads[source, id(pool)] = pool._upload(self._values[source])
            return self._uploads[source, id(pool)]

        args, kwargs = self._schedule.nodes[index].arguments(value_of)
        stays = index not in self._outputs and all(self._readers(index, pool))
        return args, kwargs, pool._keeper() if stays else None

    def release(self, index: int) -> None:
        """A node has finished."""
        for key in [key for key in self._uploads if key[0] in self._schedule.reads[index]]:
            if self._values[key[0]] is None:
                del self._uploads[key]
