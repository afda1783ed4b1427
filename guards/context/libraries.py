"""What towline knows of other libraries' state. Each part wakes when its library is imported."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any

from towline.guards.context import carriers
from towline.guards.context.carriers import Recipe

_lock = threading.RLock()
_decimal_var: ContextVar[Any] | None = None


def _torch() -> None:
    from towline.guards.integrations import torch

    torch.activate()


def _cupy() -> None:
    from towline.guards.cuda import devices
    from towline.guards.cuda.cupy_driver import CuPyDevices

    devices.install_real(CuPyDevices())


def _decimal() -> None:
    global _decimal_var
    probe = Context()  # the module does not expose its variable, but sets it on first use
    probe.run(sys.modules["decimal"].getcontext)
    for var in probe:
        _decimal_var = var
        carriers.rewrite(var, lambda context: context.copy())


def _thread_bound(module: str, attribute: str) -> Callable[[], None]:
    """For a variable that describes the caller's thread, and so would mislead a task."""

    def wake() -> None:
        var = getattr(sys.modules[module], attribute, None)
        if var is not None:
            carriers.rewrite(var, lambda _: None)

    return wake


dormant: dict[str, Callable[[], None]] = {
    "torch": _torch,
    "cupy": _cupy,
    "decimal": _decimal,
    "sniffio": _thread_bound("sniffio", "current_async_library_cvar"),
    "distributed.client": _thread_bound("distributed.client", "_current_client"),
    "distributed.worker": _thread_bound("distributed.worker", "_worker_cvar"),
}


def is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    return module is not None and not getattr(spec, "_initializing", False)


def wake(just_imported: str = "") -> None:
    """Activate the carriers of the libraries that have been imported since the last call."""
    for name in tuple(dormant):
        if name == just_imported or is_imported(name):
            with _lock:
                if start := dormant.get(name):
                    start()
                    dormant.pop(name, None)


def recipes(var: ContextVar[Any], context: Context) -> list[Recipe] | None:
    """How `var` crosses processes, if it is one that cannot be found by name or pickled as is."""
    value = context[var]
    if var is _decimal_var:
        return [("decimal", _call, ("decimal", "setcontext", value))]
    if var.name.startswith("structlog_") and "structlog.contextvars" in sys.modules:
        key = var.name.removeprefix("structlog_")
        return [] if value is ... else [("structlog.contextvars", _bind_structlog, (key, value))]
    if var is _lookup("numpy._core.umath", "_extobj_contextvar"):
        return [("numpy", _set_errstate, context.copy().run(_errstate))]
    if var is _lookup("opentelemetry.context", "_RUNTIME_CONTEXT", "_current_context"):
        return _trace_recipes(value)
    return None


def _lookup(module: str, *path: str) -> object:
    found: object = sys.modules.get(module)
    for name in path:
        found = getattr(found, name, None)
    return found


def _call(module: str, function: str, *args: object) -> None:
    getattr(sys.modules[module], function)(*args)


def _bind_structlog(key: str, value: object) -> None:
    sys.modules["structlog.contextvars"].bind_contextvars(**{key: value})


def _errstate() -> tuple[Any, ...]:
    np = sys.modules["numpy"]
    return np.geterr(), np.geterrcall(), np.getbufsize()


def _set_errstate(modes: dict[str, str], callback: object, bufsize: int) -> None:
    np = sys.modules["numpy"]
    np.seterr(**modes)
    np.seterrcall(callback)
    np.setbufsize(bufsize)


def _propagator(module: str) -> Any:
    if module == "opentelemetry.trace":
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        return TraceContextTextMapPropagator()
    from opentelemetry.baggage.propagation import W3CBaggagePropagator

    return W3CBaggagePropagator()


def _trace_recipes(context: object) -> list[Recipe]:
    found: list[Recipe] = []
    for module in ("opentelemetry.trace", "opentelemetry.baggage"):
        headers: dict[str, str] = {}
        if context and module in sys.modules:
            _propagator(module).inject(headers, context)
        if headers:
            found.append((module, _attach_trace, (module, headers)))
    return found


def _attach_trace(module: str, headers: dict[str, str]) -> None:
    otel = sys.modules["opentelemetry.context"]
    otel.attach(_propagator(module).extract(headers, otel.get_current()))
