"""The kernel through which an operator's backward function joins torch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from towline.kernels.keys import DispatchKeySet, Tier
from towline.kernels.schema import Schema, accepts
from towline.kernels.symbols import mapped

if TYPE_CHECKING:
    from towline.kernels.operators import Operator

_SLOT = object()  # where a tensor goes


class Backward:
    def __init__(self, fn: Callable[..., Any], schema: Schema) -> None:
        if not callable(fn) or not accepts(fn, "grad", *schema.names):
            raise TypeError(f"a backward of {schema} must take (grad, {', '.join(schema.names)})")
        self._fn = fn

    def __call__(self, op: Operator, keys: DispatchKeySet, stack: list[Any]) -> None:
        import torch

        tensors: list[Any] = []

        def take(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            tensors.append(value)
            return _SLOT

        # Autograd sees only tensors that are direct arguments, so those in lists are taken out.
        outline = mapped(op._schema.pop_arguments(stack), take)
        below = DispatchKeySet(key for key in keys if key._tier < Tier.AUTOGRAD)
        result = _function().apply((op, below, outline, self._fn), *tensors)
        op._schema.push_results(stack, result)


def _filled(outline: list[Any], tensors: Any) -> Any:
    rest = iter(tensors)
    return mapped(outline, lambda value: next(rest) if value is _SLOT else value)


def _gradients(outline: Any, given: Any) -> list[Any]:
    """One for each tensor in `outline`."""
    if type(outline) is dict:
        return [g for key in outline for g in _gradients(outline[key], given and given.get(key))]
    if type(outline) is list or type(outline) is tuple:
        given = [None] * len(outline) if given is None else given
        return [g for pair in zip(outline, given, strict=True) for g in _gradients(*pair)]
    return [given] if outline is _SLOT else []


@functools.cache
def _function() -> Any:
    import torch

    class TowlineOperator(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, call: Any, *tensors: Any) -> Any:
            op, keys, outline, _ = ctx.call = call
            ctx.save_for_backward(*tensors)
            return op.redispatch(keys, *_filled(outline, [t.detach() for t in tensors]))

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            op, _, outline, fn = ctx.call
            given = fn(grads if len(grads) > 1 else grads[0], *_filled(outline, ctx.saved_tensors))
            if len(outline) == 1 and not isinstance(given, tuple):
                given = (given,)
            if not isinstance(given, tuple | list) or len(given) != len(outline):
                raise TypeError(
                    f"the backward of {op._schema} must return a tuple of {len(outline)} "
                    "gradients, with None for an argument that has none"
                )
            return None, *_gradients(outline, given)

    return TowlineOperator
