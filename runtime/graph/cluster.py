"""A run's nodes on a cluster: values that only such nodes read stay there, or are sent once."""

from __future__ import annotations

from typing import Any

from towline.executors.core.admission import PoolState
from towline.graph.nodes import NodeSpec
from towline.graph.values import Values
from towline.pools import PoolTable


class Cluster:
    def __init__(self, values: Values, table: PoolTable) -> None:
        self._schedule, self._values, self._table = values.schedule, values.of, table
        self._outputs = set(self._schedule.outputs)
        self._uploads: dict[tuple[int, PoolState], Any] = {}

    def _readers(self, index: int, pool: PoolState) -> list[bool]:
        """For each node that reads a value, whether it runs on `pool`."""
        nodes, reads = self._schedule.nodes, self._schedule.reads
        places = [nodes[i].placement for i in self._schedule.followers[index] if index in reads[i]]
        return [bool(p and p.on and self._table.find(p.on) is pool) for p in places]

    def prepare(
        self, index: int, pool: PoolState
    ) -> tuple[tuple[Any, ...], dict[str, Any], object]:
        """A node's arguments, and its request."""
        from towline.executors.dask.request import DaskRequest, upload

        def value_of(node: NodeSpec) -> Any:
            source = self._schedule.position[node]
            if (source, pool) not in self._uploads:
                if sum(self._readers(source, pool)) < 2:
                    return self._values[source]
                self._uploads[source, pool] = upload(self._values[source])
            return self._uploads[source, pool]

        args, kwargs = self._schedule.nodes[index].arguments(value_of)
        stays = index not in self._outputs and all(self._readers(index, pool))
        return args, kwargs, DaskRequest(keep=stays)

    def release(self, index: int) -> None:
        """A node has finished."""
        for key in [key for key in self._uploads if key[0] in self._schedule.reads[index]]:
            if self._values[key[0]] is None:
                del self._uploads[key]
