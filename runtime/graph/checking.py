"""Running a schedule's `Meta` kernels, to find a wrong shape before any real work is done."""

from __future__ import annotations

from typing import Any

from towline.graph.schedule import Schedule
from towline.guards.errors import note
from towline.kernels import arrays
from towline.kernels.keys import COMPOSITE, META, DispatchKeySet
from towline.kernels.operators import Operator, dispatcher_of
from towline.kernels.symbols import MetaArray
from towline.nested import leaves, map_leaves

UNKNOWN = object()
_META_ONLY = DispatchKeySet([META])


def _as_meta(value: Any) -> Any:
    if isinstance(value, MetaArray) or not arrays.mask_of([value]):
        return value
    has_shape = hasattr(value, "shape") and hasattr(value, "dtype") and not hasattr(value, "dims")
    return MetaArray(value.shape, value.dtype) if has_shape else UNKNOWN


def infer(schedule: Schedule, inputs: dict[str, Any], composites: bool) -> list[Any]:
    """Each node's result as `MetaArray`s. It is `UNKNOWN` at and after a node with no kernel."""
    values: list[Any] = []
    for index, node in enumerate(schedule.nodes):
        op, value = node.fn, UNKNOWN
        if op is None:
            value = map_leaves(inputs[node.name], _as_meta)
        elif isinstance(op, Operator) and not any(
            values[other] is UNKNOWN for other in schedule.reads[index]
        ):
            args, kwargs = map_leaves(
                node.arguments(lambda n: values[schedule.position[n]]), _as_meta
            )
            dispatcher = dispatcher_of(op)
            kernels = dispatcher.kernels.current
            able = META in kernels or (composites and COMPOSITE in kernels)
            if able and not any(leaf is UNKNOWN for leaf in leaves([args, kwargs])):
                try:
                    value = op.redispatch(_META_ONLY, *dispatcher.schema.bind(args, kwargs))
                except Exception as error:
                    note(error, f"On {node.describe()}, while checking shapes")
                    raise
        values.append(value)
    return values


def before_run(schedule: Schedule, inputs: dict[str, Any]) -> None:
    """Check with the Meta kernels that there are, unless they have seen these shapes already."""
    shapes = map_leaves(inputs, _as_meta)
    plain = all(type(x) in (MetaArray, int, float, bool, str) for x in leaves(shapes))
    if not plain or shapes != schedule.checked:
        infer(schedule, inputs, composites=False)
        schedule.checked = shapes if plain else None
