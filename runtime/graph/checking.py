"""Running a schedule's `Meta` kernels, to find a wrong shape before any real work is done."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from towline.containers import leaves, map_leaves
from towline.graph.schedule import Schedule
from towline.guards.errors import note
from towline.kernels import DispatchKey, DispatchKeySet, MetaArray, Operator, arrays
from towline.kernels.operators import dispatcher_of
from towline.kernels.schema import schema_of

UNKNOWN = object()
_META_ONLY = DispatchKeySet([DispatchKey.Meta])


def _as_meta(value: Any) -> Any:
    if isinstance(value, MetaArray) or not arrays.mask_of([value]):
        return value
    has_shape = hasattr(value, "shape") and hasattr(value, "dtype") and not hasattr(value, "dims")
    return MetaArray(value.shape, value.dtype) if has_shape else UNKNOWN


def _shapes(value: Any) -> Any:
    return map_leaves(value, _as_meta, fresh=True)


def _known(values: Iterable[object]) -> bool:
    return not any(value is UNKNOWN for value in values)


def infer(schedule: Schedule, inputs: dict[str, Any], composites: bool) -> list[Any]:
    """Each node's result as `MetaArray`s. It is `UNKNOWN` at and after a node with no kernel."""
    values: list[Any] = []
    for index, node in enumerate(schedule.nodes):
        op, value = node.fn, UNKNOWN
        if op is None:
            value = _shapes(inputs[node.name])
        elif isinstance(op, Operator) and _known(values[i] for i in schedule.reads[index]):
            args, kwargs = _shapes(node.arguments(lambda n: values[schedule.position[n]]))
            kernels = dispatcher_of(op).kernels.current
            able = DispatchKey.Meta in kernels or (composites and DispatchKey.Composite in kernels)
            if able and _known(leaves([args, kwargs])):
                try:
                    value = op.redispatch(_META_ONLY, *schema_of(op).bind(args, kwargs))
                except Exception as error:
                    note(error, f"On {node.describe()}, while checking shapes")
                    raise
        values.append(value)
    return values


def before_run(schedule: Schedule, inputs: dict[str, Any]) -> None:
    """Check with the Meta kernels that there are, unless they have seen these shapes already."""
    shapes = _shapes(inputs)
    plain = all(type(x) in (MetaArray, int, float, bool, str) for x in leaves(shapes))
    if not plain or shapes != schedule.checked:
        infer(schedule, inputs, composites=False)
        schedule.checked = shapes if plain else None
