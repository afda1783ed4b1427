"""The arrays among a call's arguments: their keys, their device, and copies to another."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from towline.containers import leaves
from towline.guards.cuda import devices
from towline.kernels import keys
from towline.kernels.keys import CPU_BIT, CUDA_BIT, NAMED_BIT, DispatchError, DispatchKey, Tier
from towline.kernels.symbols import MetaArray
from towline.kernels.tables import Registration, Table

KeyRule = DispatchKey | Callable[[Any], DispatchKey]
Rule = int | Callable[[Any], int]  # a type's keys as a mask, or how to get them from a value

dispatchers: weakref.WeakSet[Any] = weakref.WeakSet()  # guarded by `tables.lock`
_rules: dict[type, Rule] = {}
_TORCH_BACKENDS = {"cpu": DispatchKey.CPU, "cuda": DispatchKey.CUDA, "meta": DispatchKey.Meta}


def clear_caches() -> None:
    """Call this when a table that all operators share has changed."""
    global _rules
    _rules = {}
    for dispatcher in list(dispatchers):
        dispatcher.clear_routes()


user_types: Table[type, KeyRule] = Table(clear_caches, __name__, "user_types")


def register_array_type(kind: type, key: KeyRule) -> Registration:
    """Make arguments of a class, and of its subclasses, add a dispatch key to a call.

    Args:
        kind: The class.
        key: The key, or a function that takes the argument and returns its key.

    Returns:
        A handle. Its `remove()`, or the end of its `with` block, undoes the registration.

    Raises:
        TypeError: If `kind` is not a class, or `key` is neither a key nor callable.
        ValueError: If `key` is `Autograd` or `Composite`, which no call has.

    Example:
        >>> from towline.kernels import DispatchKey, define_op, register_array_type
        >>> class Matrix: ...
        >>> Sparse = DispatchKey.define("Sparse", backend=True)
        >>> kind = define_op(lambda x: ...)
        >>> with register_array_type(Matrix, Sparse), kind.impl(Sparse, lambda x: "sparse"):
        ...     kind(Matrix())
        'sparse'
    """
    if not isinstance(kind, type):
        raise TypeError(f"register_array_type needs a class, not {kind!r}")
    if not callable(key):
        _checked_bit(key)
    return user_types.add(kind, key)


def _checked_bit(key: object) -> int:
    key = keys.checked(key)
    if keys.tier_of(key) is Tier.ALIAS:
        raise ValueError(f"{key} is an alias, which only kernels can be registered for")
    return keys.bit_of(key)


def _with_autograd(tensor: Any, backend: DispatchKey) -> int:
    wanted = tensor.requires_grad and sys.modules["torch"].is_grad_enabled()
    return _checked_bit(backend) | (keys.bit_of(keys.autograd_key(backend)) if wanted else 0)


def _tensor(tensor: Any) -> int:
    if tensor.is_cpu and not tensor.requires_grad:
        return CPU_BIT
    backend = _TORCH_BACKENDS.get(tensor.device.type)
    if backend is None:
        raise DispatchError(
            f"no back end is known for tensors on {tensor.device}; "
            "name one with register_array_type(torch.Tensor, fn)"
        )
    return _with_autograd(tensor, backend)


# By package and class name, so that none of them has to be imported.
_BUILT_IN: dict[tuple[str, str], Rule] = {
    ("numpy", "ndarray"): CPU_BIT,
    ("cupy", "ndarray"): lambda _: CUDA_BIT,
    ("towline", "Array"): lambda _: CUDA_BIT,  # of the simulated devices
    ("towline", MetaArray.__name__): keys.META_BIT,
    ("torch", "Tensor"): _tensor,
    ("xarray", "DataArray"): lambda array: NAMED_BIT | mask_of([array.data]),
    ("xarray", "Variable"): lambda array: NAMED_BIT | mask_of([array.data]),
    ("xarray", "Dataset"): lambda dataset: NAMED_BIT | mask_of(dataset.data_vars.values()),
    ("builtins", "list"): lambda members: mask_of(members),
    ("builtins", "tuple"): lambda members: mask_of(members),
    ("builtins", "dict"): lambda members: mask_of(members.values()),
}


def _user_rule(kind: type, given: KeyRule) -> Rule:
    choose = given if callable(given) else lambda _: given
    if any(base.__name__ == "Tensor" and base.__module__ == "torch" for base in kind.__mro__):
        return lambda tensor: _with_autograd(tensor, choose(tensor))
    return (lambda value: _checked_bit(choose(value))) if callable(given) else keys.bit_of(given)


def rule_of(kind: type) -> Rule:
    rules = _rules  # first, so that an answer from an older table is not kept
    rule = rules.get(kind)
    if rule is None:
        rule = 0
        for base in kind.__mro__:
            name = str(base.__module__).partition(".")[0], base.__name__
            if base in user_types.current or name in _BUILT_IN:
                given = user_types.current.get(base)
                rule = _BUILT_IN[name] if given is None else _user_rule(kind, given)
                break
        if len(rules) > 4096:  # some programs make classes without end
            rules.clear()
        rules[kind] = rule
    return rule


def mask_of(values: Iterable[Any]) -> int:
    mask = 0
    for value in values:
        rule = _rules.get(type(value))
        if rule is None:
            rule = rule_of(type(value))
        mask |= rule if isinstance(rule, int) else rule(value)
    return mask


def arrays_in(values: Any) -> list[Any]:
    """The arrays in `values`, in containers and in xarray's objects too."""
    found = []
    for value in leaves(values):
        if hasattr(value, "data_vars") and mask_of([value]) & NAMED_BIT:
            found += arrays_in(dict(value.data_vars))
        elif mask := mask_of([value]):
            labelled = mask & NAMED_BIT and hasattr(value, "dims")
            found += arrays_in([value.data]) if labelled else [value]
    return found


def _is_host_array(value: object) -> bool:
    """One of no dimensions counts as a number."""
    return bool(getattr(value, "ndim", 1) and mask_of([value]) & CPU_BIT)


def cuda_device(args: Any, name: str) -> int | None:
    """The one device of a call's arrays."""
    arrays = arrays_in(args)
    found = {index for index in map(devices.device_of, arrays) if index is not None}
    places = [f"cuda:{index}" for index in sorted(found)]
    if found and any(map(_is_host_array, arrays)):
        places.insert(0, "the CPU")
    if len(places) > 1:
        raise DispatchError(f"operator {name!r} got arrays on {' and '.join(places)}")
    return found.pop() if found else None


def to_host(value: Any) -> Any:
    if devices.device_of(value) is None:
        return value
    return value.cpu() if hasattr(value, "is_cuda") else value.get()


def to_device(value: Any, index: int, from_host: bool) -> Any:
    """Queue a copy on the current stream of device `index`, which is the current one."""
    where = devices.device_of(value)
    stays_on_host = not (from_host and hasattr(value, "ndim") and _is_host_array(value))
    if where == index or (where is None and stays_on_host):
        return value
    return value.to(f"cuda:{index}") if hasattr(value, "is_cuda") else devices.copy_here(value)
