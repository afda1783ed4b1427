"""Dispatch keys, their order, and sets of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from operator import attrgetter
from typing import Any, ClassVar

from towline.guards.errors import TowlineError
from towline.guards.locks import new_fork_blocking_lock


class DispatchError(TowlineError):
    """No kernel can serve a call of an operator, or a symbolic size that is needed has no value.

    Example:
        >>> import towline.kernels
        >>> op = towline.kernels.define_op(lambda x: ...)
        >>> try:
        ...     op(1)
        ... except towline.kernels.DispatchError as error:
        ...     print(str(error).partition(";")[0])
        operator '<lambda>' has no CPU kernel
    """


class Tier(IntEnum):
    """What a key is for. A higher tier is served first."""

    ALIAS = 0  # only for registration; never in a call's set
    BACKEND = 1
    COPY = 2
    AUTOGRAD = 3
    NAMED = 4
    USER = 5
    CHECK = 6


known: dict[str, DispatchKey] = {}
_lock = new_fork_blocking_lock()  # guards `known`


class _Keys(type):
    def __iter__(cls) -> Iterator[DispatchKey]:
        return iter(sorted(known.copy().values(), key=lambda key: key._rank, reverse=True))


class DispatchKey(metaclass=_Keys):
    """A reason to choose one kernel over another, such as the kind of array.

    The keys are attributes of this class, and iterating over it gives them from the highest:
    `Profile`, `NaNCheck`, your own, `Named`, the three autograd keys, `CopyToCPU`, `Meta`, your
    own back ends, `CUDA` and `CPU`. `Autograd` and `Composite` are aliases: a kernel that is
    registered for one serves several keys.

    Raises:
        TypeError: If the class is called. `DispatchKey.define` makes a key.

    Example:
        >>> import towline.kernels
        >>> towline.kernels.DispatchKey.CPU.name
        'CPU'
    """

    CPU: ClassVar[DispatchKey]
    CUDA: ClassVar[DispatchKey]
    Meta: ClassVar[DispatchKey]
    CopyToCPU: ClassVar[DispatchKey]
    AutogradCPU: ClassVar[DispatchKey]
    AutogradCUDA: ClassVar[DispatchKey]
    AutogradOther: ClassVar[DispatchKey]
    Named: ClassVar[DispatchKey]
    NaNCheck: ClassVar[DispatchKey]
    Profile: ClassVar[DispatchKey]
    Autograd: ClassVar[DispatchKey]
    Composite: ClassVar[DispatchKey]

    name: str
    _tier: Tier
    _rank: tuple[Tier, float, str]
    _bit: int

    def __init__(self) -> None:
        raise TypeError("make a key with DispatchKey.define(name)")

    @staticmethod
    def define(name: str, *, backend: bool = False, priority: int = 0) -> DispatchKey:
        """Add a key, which is then also `DispatchKey.<name>`. The same arguments give the same key.

        Args:
            name: An identifier that does not start with an underscore.
            backend: Whether it stands for a kind of array. A call fails if its back end has no
                kernel, whereas any other key with no kernel is skipped.
            priority: Among your own keys, the one with the higher priority is served first.

        Raises:
            ValueError: If the name is not valid, or a different key has it.
            TypeError: If `priority` is not an int.

        Example:
            >>> from towline.kernels import DispatchKey
            >>> DispatchKey.define("Sparse", backend=True) is DispatchKey.Sparse
            True
        """
        if not isinstance(name, str) or not name.isidentifier() or name[0] == "_":
            raise ValueError(f"a key's name must be an identifier, such as 'Sparse', not {name!r}")
        if not isinstance(priority, int):
            raise TypeError(f"priority must be a whole number, not {priority!r}")
        return _key(name, Tier.BACKEND if backend else Tier.USER, priority)

    def __reduce__(self) -> tuple[Any, ...]:
        return _key, (self.name, self._tier, self._rank[1])

    def __repr__(self) -> str:
        return self.name


def _key(name: str, tier: Tier, priority: float) -> DispatchKey:
    """The key of that name. The order depends on no history, so all processes agree on it."""
    with _lock:
        if name not in known and not hasattr(DispatchKey, name):
            key = object.__new__(DispatchKey)
            key.name, key._tier, key._rank = name, tier, (tier, priority, name)
            key._bit = 1 << len(known)
            setattr(DispatchKey, name, known.setdefault(name, key))
    if name not in known or known[name]._rank != (tier, priority, name):
        raise ValueError(f"DispatchKey.{name} exists, and is different; choose another name")
    return known[name]


_FAR = float(2**62)  # beyond any priority of users' back ends
_key("CPU", Tier.BACKEND, -2 * _FAR)
_key("CUDA", Tier.BACKEND, -_FAR)
_key("Meta", Tier.BACKEND, _FAR)
_key("CopyToCPU", Tier.COPY, 0)
_key("AutogradCPU", Tier.AUTOGRAD, 0)
_key("AutogradCUDA", Tier.AUTOGRAD, 1)
_key("AutogradOther", Tier.AUTOGRAD, 2)
_key("Named", Tier.NAMED, 0)
_key("NaNCheck", Tier.CHECK, 0)
_key("Profile", Tier.CHECK, 1)
_key("Autograd", Tier.ALIAS, 0)
_key("Composite", Tier.ALIAS, 1)

# A set of keys is a mask, with one bit for each. Bits, unlike names, differ between processes.
tier_of: Callable[[DispatchKey], Tier] = attrgetter("_tier")
bit_of: Callable[[DispatchKey], int] = attrgetter("_bit")
to_mask: Callable[[DispatchKeySet], int] = attrgetter("_mask")
CPU_BIT, CUDA_BIT, META_BIT = (known[name]._bit for name in ("CPU", "CUDA", "Meta"))
NAMED_BIT, PROFILE_BIT = known["Named"]._bit, known["Profile"]._bit


def autograd_key(backend: DispatchKey) -> DispatchKey:
    return known[f"Autograd{backend}" if backend.name in ("CPU", "CUDA") else "AutogradOther"]


def checked(key: object) -> DispatchKey:
    if not isinstance(key, DispatchKey):
        names = ", ".join(each.name for each in DispatchKey)
        raise TypeError(f"expected a DispatchKey, not {key!r}; the keys are {names}")
    return key


class DispatchKeySet:
    """An immutable set of keys, which iterates from the highest.

    Args:
        keys: Its members, in any order.

    Raises:
        TypeError: If one is not a `DispatchKey`.

    Example:
        >>> from towline.kernels import DispatchKey, DispatchKeySet
        >>> DispatchKeySet([DispatchKey.CPU, DispatchKey.Profile])
        {Profile, CPU}
    """

    __slots__ = ("_keys", "_mask")

    def __init__(self, keys: Iterable[DispatchKey] = ()) -> None:
        self._keys = tuple(sorted(set(map(checked, keys)), key=lambda k: k._rank, reverse=True))
        self._mask = sum(key._bit for key in self._keys)

    @property
    def highest(self) -> DispatchKey | None:
        """The highest key, or `None`. In a boxed kernel it is the key that is being served."""
        return self._keys[0] if self._keys else None

    def below(self, key: DispatchKey | None = None) -> DispatchKeySet:
        """The keys that are lower than `key`, which a kernel passes to `redispatch`.

        Args:
            key: By default, the highest key of this set.

        Raises:
            TypeError: If `key` is not a `DispatchKey`.

        Example:
            >>> from towline.kernels import DispatchKey, DispatchKeySet
            >>> DispatchKeySet([DispatchKey.CPU, DispatchKey.Profile]).below()
            {CPU}
        """
        limit = self.highest if key is None else checked(key)
        return from_mask(sum(k._bit for k in self._keys if limit and k._rank < limit._rank))

    def __iter__(self) -> Iterator[DispatchKey]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DispatchKeySet) and self._mask == other._mask

    def __hash__(self) -> int:
        return self._mask

    def __reduce__(self) -> tuple[Any, ...]:
        return DispatchKeySet, (self._keys,)

    def __repr__(self) -> str:
        return f"{{{', '.join(key.name for key in self._keys)}}}"


_sets: dict[int, DispatchKeySet] = {}


def from_mask(mask: int) -> DispatchKeySet:
    if mask not in _sets:
        _sets[mask] = DispatchKeySet(key for key in DispatchKey if key._bit & mask)
    return _sets[mask]


def with_local(mask: int, local: tuple[frozenset[str], frozenset[str]]) -> int:
    """`mask`, plus the context's included keys, less its excluded ones."""
    for name in local[0] - local[1]:
        if name not in known or known[name]._tier is Tier.ALIAS:
            raise DispatchError(
                f"include_keys names {name!r}, which is no key that a call can have in this "
                "process; define it, with DispatchKey.define, in a module that is imported here"
            )
        mask |= known[name]._bit
    return mask & ~sum(known[name]._bit for name in local[1] if name in known)
