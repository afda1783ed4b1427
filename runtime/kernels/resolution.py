"""Which of an operator's kernels serves a key: pure functions of the tables."""

from __future__ import annotations

from collections.abc import Mapping

from towline.kernels.functions import KernelFunction
from towline.kernels.keys import DispatchKey, Tier, autograd_key, tier_of

Kernels = Mapping[DispatchKey, KernelFunction]


def resolve(key: DispatchKey, own: Kernels, shared: Kernels) -> tuple[KernelFunction | None, str]:
    """The kernel for `key`, and where it comes from. `shared` holds the fallbacks."""
    tier, composite = tier_of(key), own.get(DispatchKey.Composite)
    if key in own:
        return own[key], "kernel"
    if composite and tier is Tier.BACKEND:
        return composite, "Composite"
    if tier is Tier.AUTOGRAD:
        served = any(tier_of(k) is Tier.BACKEND and autograd_key(k) is key for k in own)
        if composite and not served:
            return composite, "Composite"
        if composite and key is DispatchKey.AutogradOther:
            return KernelFunction.ambiguous_autograd_other(), "ambiguous"
        if DispatchKey.Autograd in own:
            return own[DispatchKey.Autograd], "Autograd"
    if key in shared:
        return shared[key], "fallback"
    return (None, "missing") if tier is Tier.BACKEND else (KernelFunction.fallthrough(), "default")


def table(own: Kernels, shared: Kernels) -> str:
    rows = [("key", "from", "kernel")]
    for key in DispatchKey:
        if tier_of(key) is not Tier.ALIAS:
            kernel, source = resolve(key, own, shared)
            rows.append((key.name, source, "" if kernel is None else repr(kernel)))
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{key:{width}}  {source:9}  {name}".rstrip() for key, source, name in rows)
