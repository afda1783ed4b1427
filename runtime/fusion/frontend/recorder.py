"""`Recorder`: putting a function's numbers and operations into a graph.

The function's Python code takes one path, which may depend on numbers, on sizes, and on which
operations raise. Each such fact gets a *guard*: a value that every call computes, in the function's
order, and that raises if the fact no longer holds. The call then needs another trace.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from towline.containers import CONTAINERS, map_leaves
from towline.fusion.errors import FusionError
from towline.fusion.frontend import calls, orders, views
from towline.fusion.frontend.budget import Budget
from towline.fusion.frontend.cache_keys import fingerprint, is_constant
from towline.fusion.frontend.calls import Call, is_array
from towline.fusion.frontend.examples import Examples, read_only
from towline.fusion.frontend.ir import DType, Extent, Graph, Kind, Value, View
from towline.fusion.frontend.operations import Unfusable, supported
from towline.fusion.frontend.proxies import Array, Memory, Number, Tracer

# A fused form gives up with one of these. The library then makes the call, or raises its own error.
NOT_FUSED = Unfusable, ValueError, TypeError, IndexError, ArithmeticError


def _itself(number: Any) -> Any:
    return number


def _as_scalar(array: Any) -> Any:
    return array[()]


class Recorder(Tracer):
    def __init__(self, library: Any, home: str) -> None:
        self.graph, self.examples = Graph(), Examples(library)
        self.library, self.home = library, home
        self.is_active = True
        self.failure: Exception | None = None  # kept here too, since the function may catch it
        self.own_error: Exception | None = None  # the last that the plain function would raise too
        self.arguments: dict[Value, Any] = {}  # those that are arrays
        self.lines: dict[Value, str | None] = {}  # of the library's calls
        self.keeps_objects = False  # in its result, or as arguments of a library's call
        self.changes_arrays = False
        self.given_out: list[Value] = []  # what a library might make a view of
        self.if_changed: list[Value] = []  # guards that matter only if some array is changed
        self.unless_written: dict[Value, Value] = {}  # a reshape, and a value that can replace it
        self.subscripts: dict[object, tuple[View, bool]] = {}
        self._errstate, self.budget = np.geterr(), Budget()
        self._captured: dict[object, tuple[bytes, Array]] = {}
        self._arithmetic: dict[object, Value] = {}
        self._unpinned: list[Number] = []  # those that known arrays are computed from

    def fail(self, error: Exception) -> NoReturn:
        self.failure = self.failure or error
        raise error

    def refuse(self, use: str) -> NoReturn:
        if not self.is_active:
            raise FusionError("a traced array has outlived its call; pass it on as an argument")
        problem, _, remedy = use.partition("; ")
        reason = f"a fused function cannot {problem}, since it is traced once for all values"
        self.fail(
            FusionError(f"{reason}; {remedy}{', or ' * bool(remedy)}do that outside the function")
        )

    def spend(self, elements: int) -> None:
        if error := self.failure or self.budget.spend(elements):
            self.fail(error)

    # Operands.

    def adopt(self, args: Any, kwargs: Any) -> tuple[Any, Any, bool]:
        """With this trace's proxies for all arrays. Also, whether they are all known."""
        found: list[Any] = []

        def adopted(leaf: Any) -> Any:
            kind = type(leaf)
            if kind is tuple:  # these two are most of a trace, and `map_leaves` is slow
                return tuple(map(adopted, leaf))
            if kind is slice:
                return slice(adopted(leaf.start), adopted(leaf.stop), adopted(leaf.step))
            if kind is Array or kind is Number:
                if leaf.recorder is not self:
                    return adopted(unwrapped(leaf))
            elif leaf is None or kind is int or kind is float:
                return leaf
            elif not is_array(leaf):
                return map_leaves(leaf, adopted, True) if isinstance(leaf, CONTAINERS) else leaf
            else:
                leaf = self._capture(leaf)
            found.append(leaf)
            return leaf

        args = list(map(adopted, args))
        kwargs = kwargs and map_leaves(kwargs, adopted, fresh=True)
        for leaf in found:
            if type(leaf) is Array and not leaf.memory.is_known:
                return args, kwargs, False
        self._unpinned += [leaf for leaf in found if type(leaf) is Number]
        return args, kwargs, True

    def _capture(self, array: Any) -> Array:
        """A copy, since the function may go on to change the array."""
        place = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
        key, bits = (place, array.shape, array.strides, array.dtype), array.tobytes()
        if key not in self._captured or self._captured[key][0] != bits:
            if error := self.budget.capture(len(bits)):
                self.fail(error)
            here = self.library.array(array)
            value = self.graph.array(Kind.INPUT, here, detail=here)
            self.note_sharing(value, array)
            self._captured[key] = bits, self.given(value, here, is_known=True)
        return self._captured[key][1]

    def note_sharing(self, value: Value, array: Any) -> None:
        for other, argument in self.arguments.items():
            is_alike = isinstance(array, np.ndarray) == isinstance(argument, np.ndarray)
            if is_alike and self.library.may_share_memory(array, argument):
                self.graph.may_alias(value, other)

    def given(self, value: Value, array: Any, is_known: bool) -> Array:
        memory = Memory(value, is_known)
        memory.is_shared = True
        self.examples.give(memory, array)
        return Array(self, memory)

    def real(self, leaf: Any) -> Any:
        """What the trace stores for a leaf of its result, or of a call's arguments."""
        if type(leaf) is Number:
            return leaf.ir_value
        if type(leaf) is not Array:
            self.keeps_objects |= not is_constant(leaf)
            return leaf
        value = views.real(self.graph, leaf.ir_value)
        if leaf.is_scalar and self.library is np:  # CuPy has no scalars
            return self.graph.add(Kind.ALIAS, "scalar", value.dtype, (), (value,), _as_scalar)
        return value

    def operand(self, given: Any, dtype: DType, convert: Any = None) -> Value:
        """A kernel's operand. A number goes through `convert`, by default the type itself."""
        if type(given) is Array:
            value = given.ir_value
            supported(value.dtype, dtype)
            return self.graph.cast(value, dtype)
        convert = convert or dtype.type
        if type(given) is Number:
            try:
                number = self.graph.derive(convert, given.ir_value)
            except (OverflowError, ValueError):  # NumPy decides what such a number does
                self.pin(given, partial(calls.raises, convert))
                raise Unfusable from None
            return self.graph.add(Kind.SCALAR, dtype=dtype, operands=(number,))
        if not isinstance(given, int | float | np.generic):
            raise Unfusable
        return self.graph.add(Kind.SCALAR, dtype=dtype, detail=convert(given))

    def integer(self, given: Any) -> Value:
        """A size or an index, as a host value."""
        if type(given) is int:
            return self.graph.literal(given)
        if type(given) is Number:
            if type(given.example) is int:
                return given.ir_value
            if isinstance(given.example, np.integer):
                return self.graph.derive(operator.index, given.ir_value)
        elif type(given) is Array:
            if given.is_scalar and given.memory.is_known and given.dtype.kind in "iu":
                return self.graph.literal(operator.index(given))
        elif isinstance(given, np.integer):
            return self.graph.literal(int(given))
        raise Unfusable

    def contents(self, array: Array, use: str) -> Any:
        """Only an array that no argument's data goes into has contents while it is traced."""
        if not array.memory.is_known:
            self.refuse(use)
        self.examples.catch_up()
        if not self.is_active:
            return self.examples.of(array)
        while self._unpinned:
            self.pin(self._unpinned.pop())
        array.memory.is_frozen |= bool(array.ndim)
        return read_only(self.examples.of(array))

    def pin_orders(self) -> None:
        """The trace then holds only for arguments whose axes lie in the same order in memory."""
        for value, array in self.arguments.items():
            if len(value.shape) > 1:
                check = partial(calls.expect, orders.layout, orders.layout(array))
                self.graph.host(orders.layout, check, [value], None)

    # Numbers.

    def expect_error(
        self, error: Exception, call: Call, name: str = "", target: Any = None
    ) -> None:
        """The function may catch it, so the trace holds only for calls that raise it again."""
        self.own_error = error
        check = partial(calls.expect_error, call, type(error), str(error))
        guard = self.graph.add(
            Kind.LIBRARY if name else Kind.HOST, name, None, (), call.operands, check
        )
        if target:
            self.graph.mark_write(guard, target)
        else:
            self.graph.guards.append(guard)

    def _example_of(self, call: Call) -> Any:
        try:
            return call(*[operand.example for operand in call.operands])
        except Exception as error:
            self.expect_error(error, call)
            raise

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Call:
        """It keeps any `np.errstate` that the function has entered, which may make it raise."""
        changed: Any = dict(np.geterr().items() - self._errstate.items())
        fn = np.errstate(**changed)(fn) if changed else fn
        return Call(fn, *map_leaves((tuple(args), kwargs), self.real, fresh=True))

    def on_host(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Any = None) -> Any:
        """An operation on numbers. Even if its result is unused, it may raise, so it is a guard."""
        if not self.is_active:
            return plainly(fn, args, kwargs or {}, self)
        self.spend(1)
        args = [unwrapped(x) if type(x) is Number and x.recorder is not self else x for x in args]
        # Python's own arithmetic depends on no error state, so a loop's later turns can reuse it.
        is_python = type(fn) is not np.ufunc and all(x.__class__ in (int, float) for x in args)
        key = is_python and (
            fn,
            *[x.ir_value if type(x) is Number else (type(x), x or repr(x)) for x in args],
        )
        if key in self._arithmetic:
            return self.number(self._arithmetic[key])
        call = self.call(fn, args, kwargs or {})
        example = self._example_of(call)
        constants = map_leaves((args, kwargs), lambda x: Number if type(x) is Number else x)
        checked = partial(calls.expect_type, call.quickest(), type(example))
        value = self.graph.host((call.fn, fingerprint(constants)), checked, call.operands, example)
        if key:
            self._arithmetic[key] = value
        return self.number(value)

    def compute(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn` of some numbers, which may or may not be traced."""
        return self.on_host(fn, args) if Number in map(type, args) else fn(*args)

    def number(self, value: Value) -> Any:
        number, example = Number(self, value), value.example
        # `math.log` takes an int that no float can hold, but not a proxy of one.
        return self.pin(number) if type(example) is int and example.bit_length() > 1023 else number

    def pin(self, number: Number, convert: Callable[[Any], Any] = _itself) -> Any:
        """`convert(number)`. The trace then holds only for calls in which that is the same."""
        if not self.is_active:
            return convert(number.example)
        call = Call(convert, (number.ir_value,), {})
        expected = self._example_of(call)
        self.graph.host((convert,), partial(calls.expect, convert, expected), call.operands, None)
        return expected

    def size(self, extent: Extent | None) -> Number | int:
        if extent is None or not self.is_active:
            return extent.example if extent else 1
        return Number(self, extent.root.size)

    # Arrays.

    def made(self, value: Value, is_known: bool, step: Any, may_be_scalar: bool = True) -> Array:
        """The proxy of a new array. `step` is the function and arguments that would make it."""
        self.spend(self.graph.elements(value.shape))
        value.is_call = True
        memory = Memory(value, is_known)
        self.examples.queue(memory, False, *step)
        return Array(self, memory, None, may_be_scalar and not value.shape)

    def changed(self, target: Array, is_known: bool) -> None:
        memory, self.changes_arrays = target.memory, True
        if memory.is_frozen:
            self.refuse("write into an array whose values it has already used")
        memory.is_known &= is_known

    def share(self, one: Array, other: Array) -> None:
        self.graph.may_alias(one.memory.value, other.memory.value)
        for memory in (one.memory, other.memory):
            memory.is_shared, memory.is_known = True, False

    def close(self) -> None:
        self.is_active = False
        self.examples.keep_only_known()
        self.arguments, self._captured, self._unpinned = {}, {}, []


def unwrapped(leaf: Any) -> Any:
    """For a proxy that the function kept after its trace, as in a cache: the real thing."""
    if type(leaf) is Array:
        return leaf.recorder.contents(leaf, "use an array of another trace")
    return leaf.recorder.pin(leaf) if type(leaf) is Number else leaf


def plainly(fn: Callable[..., Any], args: Any, kwargs: Any, recorder: Tracer) -> Any:
    """Make a call with the real things for one recorder's proxies."""

    def real(leaf: Any) -> Any:
        is_own = type(leaf) in (Array, Number) and leaf.recorder is recorder
        return unwrapped(leaf) if is_own else leaf

    args, kwargs = map_leaves((args, kwargs), real)
    return fn(*args, **kwargs)
