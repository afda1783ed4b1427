"""`Trace`: running a function on proxies of its arguments, and completing the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from towline.containers import map_leaves
from towline.fusion.errors import FusionError
from towline.fusion.frontend import calls, replacements, user_code, views
from towline.fusion.frontend.cache_keys import fingerprint, is_constant
from towline.fusion.frontend.calls import is_array, is_number
from towline.fusion.frontend.ir import Kind, Value, whole_view
from towline.fusion.frontend.leaks import Snapshots
from towline.fusion.frontend.namespace import Namespace
from towline.fusion.frontend.proxies import Array, Proxy
from towline.fusion.frontend.recorder import unwrapped
from towline.fusion.frontend.routing import Router


class OwnError(Exception):
    """Its cause is what the plain function would raise, before it has changed any array."""


def home_of(fn: Any) -> str:
    return user_code.package_of({"__name__": getattr(fn, "__module__", None)})


class Trace(Router):
    """`adapt(fn)` takes all of the function's parameters by position."""

    def __init__(self, fn: Any, adapt: Any, args: Sequence[Any], library: Any) -> None:
        super().__init__(library, home_of(fn))
        graph = self.graph
        self.checks: list[Callable[[], None]] = []  # guards that even equal calls must run
        self._snapshots, self._returned = Snapshots(), dict[Value, Array]()
        self._namespace = Namespace(partial(replacements.find, self), self._notice, self.home)
        self.parameters = [
            graph.add(Kind.INPUT, dtype=arg.dtype) if is_array(arg) else graph.add(Kind.HOST)
            for arg in args
        ]
        try:
            self._run(adapt(self.traceable(fn)), args)
        except Exception as error:
            if self.failure and error is not self.failure:
                raise self.failure from None
            if error is self.own_error and not graph.writes:
                raise OwnError from error
            raise
        finally:
            self._returned.clear()
            self.close()

    def traceable(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return self._namespace.copy(fn) if self.is_active else fn

    def _notice(self, value: Any) -> None:
        """Each global that the function reads."""
        if self.is_active:
            replacements.refuse_random_state(self, value)
            self._snapshots.take(value)

    def _run(self, fn: Any, args: Sequence[Any]) -> None:
        try:
            returned = fn(*map(self._argument, self.parameters, args))
        finally:
            kept = self._snapshots.undo_leaks()
        if self.failure:
            raise self.failure
        if not all(array.memory.is_known for array in kept):
            self.refuse("keep an array in a global, or in an object that outlives the call")
        self.result = map_leaves(returned, self._output, fresh=True)
        self._settle_aliases()
        # A later call with equal settings uses these objects, so they must not have changed.
        settings = [arg for arg in args if not (is_array(arg) or is_constant(arg))]
        if (
            self.keeps_objects
            and settings
            and (key := fingerprint(settings)) == fingerprint(settings)
        ):
            self.checks.append(partial(calls.expect, fingerprint, key, settings))

    def _argument(self, value: Value, arg: Any) -> Any:
        if is_number(arg):
            value.example = arg
            return self.number(value)
        if not is_array(arg):
            return arg
        self.graph.measure(value, arg)
        self.note_sharing(value, arg)
        self.arguments[value] = arg
        return self.given(value, arg, is_known=False)

    def _output(self, leaf: Any) -> object:
        if isinstance(leaf, Proxy) and leaf.recorder is not self:
            leaf = unwrapped(leaf)
        if is_array(leaf):  # every call must return an array of its own
            leaf = self.function(np.copy, (leaf,), {})
        elif not isinstance(leaf, Proxy) and not is_constant(leaf) and _may_hold_proxies(leaf):
            kind = type(leaf).__name__
            raise FusionError(f"return arrays in a tuple, list or dict, not a {kind}")
        value = self.real(leaf)
        if type(leaf) is Array and self._returned.setdefault(value, leaf) is not leaf:  # as `x[:]`
            return views.real(self.graph, self.graph.view(value, whole_view(value.shape)))
        return value

    def _settle_aliases(self) -> None:
        """Only now is it known which arrays are written, and so which views matter."""
        graph = self.graph
        written = {graph.group(write.target) for write in graph.writes if write.target}
        captured = [v for v in graph.values if v.kind is Kind.INPUT and v.detail is not None]
        if not written.isdisjoint(map(graph.group, captured)):
            self.refuse("write into an array that is neither its argument nor its own")
        if self.changes_arrays and self.given_out:
            graph.guards += self.if_changed
            self.pin_orders()
            for value in self.given_out:
                value.has_fixed_order = True
                if graph.has_broadcast_input and value.is_fusable and graph.group(value) in written:
                    self.refuse(
                        "write through a reshape of what it computed from a broadcast array"
                    )
        lazy = {
            old: new for old, new in self.unless_written.items() if graph.group(old) not in written
        }
        for value in graph.values if lazy else ():
            if value.is_fusable:
                value.operands = tuple([lazy.get(operand, operand) for operand in value.operands])


def _may_hold_proxies(result: Any) -> bool:
    """`fingerprint` reads all that an object holds, and cannot read a proxy."""
    return fingerprint(result) != fingerprint(result)
