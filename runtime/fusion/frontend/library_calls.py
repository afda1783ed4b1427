"""Recording a call that is not fused. It is made once now, to learn what it returns."""

from __future__ import annotations

import sys
from functools import partial
from traceback import walk_stack
from typing import Any

import numpy as np

from towline.containers import leaves, map_leaves
from towline.fusion.frontend import calls, ir, orders, user_code
from towline.fusion.frontend.cache_keys import is_constant
from towline.fusion.frontend.calls import Call, is_array
from towline.fusion.frontend.examples import read_only
from towline.fusion.frontend.ir import Kind, Value
from towline.fusion.frontend.proxies import Array, Memory, Number
from towline.fusion.frontend.recorder import Recorder

Source = tuple[Array, Value, Any]  # an operand's proxy, value and example

# No data decides the shape of these results, so arrays of zeros can stand for the operands. That
# saves computing every temporary before the call, which fusing might never have stored.
_BY_SHAPES = {"matmul", "dot", "tensordot", "inner", "sort", "argsort", "cumsum", "cumprod"}


def record(
    recorder: Recorder, name: str, step: Any, is_known: bool, target: Array | None = None
) -> Any:
    """`step` is the function and its arguments, and `target` the array that it writes into."""
    graph, examples = recorder.graph, recorder.examples
    proxies = [leaf for leaf in leaves(step[1:]) if type(leaf) in (Array, Number)]
    are_floats = all(type(proxy) is Number or proxy.dtype.kind in "fc" for proxy in proxies)
    by_shapes = name in _BY_SHAPES and target is None and are_floats
    if not by_shapes:
        examples.catch_up()
    if target is not None:
        recorder.changed(target, is_known)
        examples.make_writable(target.memory)
    given = [
        _zeros(recorder, p) if by_shapes and type(p) is Array else examples.of(p) for p in proxies
    ]
    given = [x if p is target else read_only(x) for p, x in zip(proxies, given, strict=True)]
    recorder.spend(max([np.size(example) for example in given], default=1))
    call, written = recorder.call(*step), None if target is None else target.ir_value
    outcome = _outcome(recorder, name, call, given, written)
    checked = partial(calls.expect_results, call.quickest(), len(leaves(outcome)))
    whole = graph.add(Kind.LIBRARY, name, operands=call.operands, detail=checked)
    recorder.lines[whole] = user_code.first_line(walk_stack(sys._getframe()), recorder.home)
    if error := recorder.budget.call_library():
        recorder.fail(error)
    if written:
        graph.mark_write(whole, written)
        return None if outcome is None else target
    graph.guards.append(whole)
    sources = [
        each for each in zip(proxies, call.operands, given, strict=True) if is_array(each[2])
    ]
    recorder.given_out += [proxy.memory.value for proxy, _, _ in sources]
    members = iter(range(len(leaves(outcome))))
    made = map_leaves(
        outcome, lambda x: _result(recorder, whole, next(members), x, sources, is_known)
    )
    if by_shapes:
        made.memory.example = None
        examples.queue(made.memory, False, *step)
    return made


def _zeros(recorder: Recorder, array: Array) -> Any:
    shape = ir.example_shape(array.extents)
    made = orders.empty(recorder.library, shape, array.dtype, array.ir_value.order, "zeros")
    return made[()] if array.is_scalar else made


def _outcome(recorder: Recorder, name: str, call: Call, given: list[Any], written: Any) -> Any:
    try:
        return call(*given)
    except Exception as error:
        try:  # the examples are read-only, which may be the only trouble
            call(*[example.copy("K") if is_array(example) else example for example in given])
        except Exception:
            recorder.expect_error(error, call, name, written)
            raise error from None
    recorder.refuse(f"let {name} write into an array")


def _result(
    recorder: Recorder, whole: Value, index: int, leaf: Any, sources: list[Source], is_known: bool
) -> Any:
    if not is_array(leaf) and not isinstance(leaf, bool | int | float | np.generic):
        if not is_constant(leaf):
            recorder.refuse(f"use the {type(leaf).__name__} that {whole.name} returns")
        return leaf
    graph, library = recorder.graph, recorder.library
    example = library.asarray(leaf)
    value = graph.array(Kind.RESULT, example, whole, detail=index)
    graph.guards.append(value)  # the function may use only its type or shape
    made = Array(recorder, Memory(value, is_known), None, not is_array(leaf))
    made.memory.example = example
    for proxy, operand, given in sources if is_array(leaf) else ():
        if library.may_share_memory(example, given):
            recorder.share(made, proxy)
        else:
            apart = partial(calls.expect_apart, library)
            recorder.if_changed.append(graph.add(Kind.HOST, "", None, (), (value, operand), apart))
    return made
