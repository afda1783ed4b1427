"""The kernel through which an operator's backward function joins torch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from towline.containers import leaves, map_leaves
from towline.kernels.keys import DispatchKeySet, Tier, tier_of
from towline.kernels.schema import OperatorBase, Schema, accepts, schema_of

_SLOT = object()  # where a tensor goes


class Backward:
    def __init__(self, fn: Callable[..., Any], schema: Schema) -> None:
        if not callable(fn) or not accepts(fn, "grad", *schema.names):
            raise TypeError(f"a backward of {schema} must take (grad, {', '.join(schema.names)})")
        self._fn = fn

    def __call__(self, op: OperatorBase, keys: DispatchKeySet, stack: list[Any]) -> None:
        import torch

        tensors: list[Any] = []

        def take(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            tensors.append(value)
            return _SLOT

        # Autograd sees only tensors that are direct arguments, so those in lists are taken out.
        template = map_leaves(schema_of(op).pop_arguments(stack), take, fresh=True)
        below = DispatchKeySet(key for key in keys if tier_of(key) < Tier.AUTOGRAD)
        result = _function().apply((op, below, template, self._fn), *tensors)
        schema_of(op).push_results(stack, result)


def _filled(template: list[Any], tensors: Any) -> Any:
    rest = iter(tensors)
    return map_leaves(template, lambda value: next(rest) if value is _SLOT else value, fresh=True)


def _gradients(template: Any, given: Any) -> list[Any]:
    """One for each tensor in `template`."""
    if template is _SLOT:
        return [given]
    count = sum(leaf is _SLOT for leaf in leaves(template))
    if given is None or not count:
        return [None] * count
    if isinstance(template, dict):
        return [g for key in template for g in _gradients(template[key], given.get(key))]
    return [g for pair in zip(template, given, strict=True) for g in _gradients(*pair)]


@functools.cache
def _function() -> Any:
    import torch

    class TowlineOperator(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, call: Any, *tensors: Any) -> Any:
            op, keys, template, _ = ctx.call = call
            ctx.save_for_backward(*tensors)
            return op.redispatch(keys, *_filled(template, [t.detach() for t in tensors]))

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            op, _, template, fn = ctx.call
            given = fn(grads if len(grads) > 1 else grads[0], *_filled(template, ctx.saved_tensors))
            if len(template) == 1 and not isinstance(given, tuple):
                given = (given,)
            if not isinstance(given, tuple | list) or len(given) != len(template):
                raise TypeError(
                    f"the backward of {schema_of(op)} must return a tuple of {len(template)} "
                    "gradients, with None for an argument that has none"
                )
            return None, *_gradients(template, given)

    return TowlineOperator
