"""`Dispatcher`: one operator's kernels, and the choice among them for each call.

A *route* is the function that serves one key set. Routes are cached in dicts, which a registration
replaces after it has changed the table. A call reads the dict before the table, so a stale route
can only land in a dict that is no longer used. Calls therefore take no lock.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from towline.guards.cuda import devices
from towline.kernels import arrays, keys, resolution, tables
from towline.kernels.functions import KernelFunction, entry_point
from towline.kernels.keys import CPU_BIT, DispatchError, DispatchKey, DispatchKeySet, Tier
from towline.kernels.schema import OperatorBase, schema_of

Route = Callable[..., Any]
KernelTable = tables.Table[DispatchKey, KernelFunction]
_MOST_TYPE_ROUTES = 1024

fallbacks = KernelTable(arrays.clear_caches, __name__, "fallbacks")


class Dispatcher:
    """`path` is a module, and the attributes that lead from it to this object."""

    def __init__(self, op: OperatorBase, *path: str) -> None:
        self.op, self.schema = op, schema_of(op)
        self.kernels = KernelTable(self.clear_routes, *path, "kernels")
        self.clear_routes()
        with tables.lock:
            arrays.dispatchers.add(self)

    def clear_routes(self) -> None:
        self._by_mask: dict[int, Route] = {}
        self.by_types: dict[tuple[type, ...], Route] = {}

    def resolve(self, key: DispatchKey) -> KernelFunction | None:
        return resolution.resolve(key, self.kernels.current, fallbacks.current)[0]

    def route(self, mask: int) -> Route:
        by_mask = self._by_mask
        route = by_mask.get(mask)
        if route is None:
            key, kernel, key_set = self._choose(mask)
            route = entry_point(kernel, self.op, key_set)
            if key is DispatchKey.CUDA:
                route = partial(self._on_device, route, mask)
            by_mask[mask] = route
        return route

    def route_by_types(self, args: Any) -> Route:
        """The route for all arguments of these types, while no key is included or excluded."""
        cache, types = self.by_types, tuple(map(type, args))
        route: Route = self._call_by_values
        if all(isinstance(arrays.rule_of(kind), int) for kind in types):
            route = self.route(self._argument_mask(args))
        if len(cache) > _MOST_TYPE_ROUTES:
            cache.clear()
        cache[types] = route
        return route

    def route_in_context(self, args: Any, profiling: object, local: Any) -> Route:
        """The route when a profiler listens, or the task has included or excluded keys."""
        mask = self._argument_mask(args) | (keys.PROFILE_BIT if profiling else 0)
        return self.route(keys.with_local(mask, local) if local else mask)

    def device(self, args: Any, mask: int) -> int | None:
        """The one CUDA device of a call's arrays, if they are on one."""
        try:
            return arrays.cuda_device(args, self.op.name)
        except DispatchError as error:
            raise self._error(f"{error}; copy them to one device", mask) from None

    def _call_by_values(self, *args: Any) -> Any:
        return self.route(self._argument_mask(args))(*args)

    def _argument_mask(self, args: Any) -> int:
        mask = arrays.mask_of(args)
        if mask == CPU_BIT:
            return mask
        if mask & keys.CUDA_BIT and not mask & keys.META_BIT:
            self.device(args, mask)
        has_backend = Tier.BACKEND in map(keys.tier_of, keys.from_mask(mask))
        return mask if has_backend else mask | CPU_BIT

    def _choose(self, mask: int) -> tuple[DispatchKey, KernelFunction, DispatchKeySet]:
        key_set, name = keys.from_mask(mask), self.op.name
        while key := key_set.highest:
            kernel = self.resolve(key)
            if kernel is None:
                hint = ", or include_keys(DispatchKey.CopyToCPU)" if key.name == "CUDA" else ""
                remedy = f"register one with {name}.impl(DispatchKey.{key}){hint}"
                raise self._error(f"operator {name!r} has no {key} kernel; {remedy}", mask)
            if not kernel.is_fallthrough():
                return key, kernel, key_set
            key_set = key_set.below()
        problem = f"every back end of this call of {name!r} is excluded or falls through"
        raise self._error(problem, mask)

    def _on_device(self, route: Route, mask: int, *args: Any) -> Any:
        index = self.device(args, mask)
        if index is None:
            return route(*args)
        undo = devices.driver().device.apply(index)
        try:
            return route(*args)
        finally:
            undo()

    def _error(self, problem: str, mask: int) -> DispatchError:
        registered = ", ".join(key.name for key in self.kernels.current) or "nothing"
        context = f"The call's keys are {keys.from_mask(mask)}, and it has kernels for {registered}"
        return DispatchError(f"{problem}. {context}")
