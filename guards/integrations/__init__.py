"""What towline knows of other libraries' state: one file for each library, with an `activate()`.

A library's file is imported after the application has imported that library, so the application
pays for no library that it does not use.
"""

from functools import partial

from towline.guards.context import libraries


def register() -> None:
    for module in ("cupy", "decimal", "distributed", "sniffio", "torch"):
        libraries.dormant[module] = partial(_activate, module)
    for module in ("numpy", "opentelemetry.context", "structlog.contextvars"):
        libraries.dormant_until_export[module] = partial(_activate, module)


def _activate(module: str) -> None:
    match module:
        case "cupy":
            from towline.guards.integrations.cupy import activate
        case "decimal":
            from towline.guards.integrations.decimal import activate
        case "distributed":
            from towline.guards.integrations.dask import activate
        case "numpy":
            from towline.guards.integrations.numpy import activate
        case "opentelemetry.context":
            from towline.guards.integrations.opentelemetry import activate
        case "sniffio":
            from towline.guards.integrations.sniffio import activate
        case "structlog.contextvars":
            from towline.guards.integrations.structlog import activate
        case "torch":
            from towline.guards.integrations.torch import activate
    activate()
