"""torch.compile: each option of `torch._dynamo.config` and its like is a context variable."""

from __future__ import annotations

import functools
import sys
from contextvars import Context, ContextVar
from typing import Any

from towline.guards.context import libraries
from towline.guards.context.libraries import Export

_MODULE = "torch.utils._config_module"


def activate() -> None:
    if hasattr(sys.modules[_MODULE], "ContextVar"):  # else they are attributes, and are not sent
        libraries.add_exporter(_export)


@functools.lru_cache(1)
def _options(module_count: int) -> dict[ContextVar[Any], tuple[str, str]]:
    kind = sys.modules[_MODULE].ConfigModule
    return {
        entry.user_override: (name, key)
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), kind)
        for key, entry in vars(module).get("_config", {}).items()
    }


def _export(var: ContextVar[Any], context: Context) -> Export | None:
    if var.name.startswith("torch.") and ("._" in var.name[6:] or "ConfigPatch" in var.name):
        return Export("")  # its caches
    if (option := _options(len(sys.modules)).get(var)) is None:
        return None
    is_set = type(context[var]) is not object
    return Export(".".join(option), [(option[0], _set, (*option, context[var]))] if is_set else [])


def _set(module: str, key: str, value: object) -> None:
    setattr(sys.modules[module], key, value)
