"""`a[index]` and `a[index] = value`. Indexing by arrays is left to the library."""

from __future__ import annotations

from typing import Any

from towline.fusion.frontend import views, writes
from towline.fusion.frontend.ir import BOOL, Value, View, whole_view
from towline.fusion.frontend.operations import Unfusable
from towline.fusion.frontend.proxies import Array
from towline.fusion.frontend.recorder import Recorder


def view_of(array: Array) -> View:
    return array.part or whole_view(array.extents)


def viewing(array: Array, view: View) -> Array:
    if array.is_scalar:
        raise Unfusable
    is_whole = not any(view.windows) and view == whole_view(array.memory.value.shape)
    return Array(array.recorder, array.memory, None if is_whole else view)


def _view(recorder: Recorder, array: Array, index: Any) -> tuple[View, bool]:
    """Also whether it is a single element, for which NumPy gives a scalar."""
    given = index if type(index) is tuple else (index,)
    none, integer = recorder.graph.literal(None), recorder.integer
    parts: list[Any] = []
    for part in given:
        if type(part) is slice:
            bounds = part.start, part.stop, part.step
            parts.append(tuple([none if bound is None else integer(bound) for bound in bounds]))
        else:
            parts.append(part if part is None or part is ... else integer(part))
    key = array.part or array.extents, *parts
    if (known := recorder.subscripts.get(key)) is None:  # a loop repeats them
        dots = parts.count(...)
        missing = array.ndim - len(parts) + parts.count(None) + dots
        if dots > 1 or missing < 0:
            raise Unfusable
        at = parts.index(...) if dots else len(parts)
        parts[at : at + 1] = [(none, none, none)] * missing
        view = views.subscript(recorder.graph, view_of(array), parts)
        known = recorder.subscripts[key] = view, not view.shape and not dots
    return known


def getitem(recorder: Recorder, array: Array, index: Any) -> Array | Value:
    view, is_element = _view(recorder, array, index)
    part = viewing(array, view)
    recorder.spend(recorder.graph.elements(view.shape))
    return recorder.graph.op("copy", part.ir_value) if is_element else part


def setitem(recorder: Recorder, array: Array, index: Any, given: Any) -> None:
    graph, value = recorder.graph, writes.source(recorder, given, array.dtype)
    if type(index) is Array and index.dtype == BOOL:
        if value.shape or not 0 < index.ndim <= array.ndim:
            raise Unfusable
        for own, theirs in zip(array.extents, index.extents, strict=False):
            if bool(own) != bool(theirs):  # a mask is not broadcast
                raise Unfusable
        axes = [*range(index.ndim), *[None] * (array.ndim - index.ndim)]
        mask = graph.view(index.memory.value, views.rearrange(view_of(index), axes))
        writes.store(recorder, array, value, mask)
        return
    view, is_element = _view(recorder, array, index)
    if is_element and value.shape:
        raise Unfusable
    writes.store(recorder, viewing(array, view), value)
