"""Which of an operator's kernels serves a key: pure functions of the tables."""

from __future__ import annotations

from collections.abc import Mapping

from towline.kernels.functions import KernelFunction
from towline.kernels.keys import (
    AUTOGRAD,
    AUTOGRAD_OTHER,
    COMPOSITE,
    DispatchKey,
    Tier,
    autograd_key,
    tier_of,
)

Kernels = Mapping[DispatchKey, KernelFunction]


def resolve(
    key: DispatchKey, own: Kernels, fallbacks: Kernels
) -> tuple[KernelFunction | None, str]:
    """The kernel for `key`, and where it comes from."""
    if key in own:
        return own[key], "kernel"
    if COMPOSITE in own and tier_of(key) is Tier.BACKEND:
        return own[COMPOSITE], "Composite"
    if tier_of(key) is Tier.AUTOGRAD:
        served = any(tier_of(k) is Tier.BACKEND and autograd_key(k) is key for k in own)
        if COMPOSITE in own and not served:
            return own[COMPOSITE], "Composite"
        if COMPOSITE in own and key is AUTOGRAD_OTHER:
            return KernelFunction.ambiguous_autograd_other(), "ambiguous"
        if AUTOGRAD in own:
            return own[AUTOGRAD], "Autograd"
    if key in fallbacks:
        return fallbacks[key], "fallback"
    if tier_of(key) is Tier.BACKEND:
        return None, "missing"
    return KernelFunction.fallthrough(), "default"


def table(own: Kernels, fallbacks: Kernels) -> str:
    rows = [("key", "from", "kernel")]
    for key in DispatchKey:
        if tier_of(key) is not Tier.ALIAS:
            kernel, source = resolve(key, own, fallbacks)
            rows.append((key.name, source, "" if kernel is None else repr(kernel)))
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{key:{width}}  {source:9}  {name}".rstrip() for key, source, name in rows)
