"""What towline knows of other libraries' state: one file for each library, with an `activate()`.

A library's file is imported after the application has imported that library, so the application
pays for no library that it does not use. `activate()` checks each private name that the file uses.
"""

from functools import partial

from towline.guards.context import compatibility, libraries

# By the module that is waited for: the one that has the version, and what a failure would cost.
_EVERY_TASK = {
    "cupy": ("cupy", "its device and streams will not reach tasks"),
    "decimal": ("decimal", "tasks will share their caller's decimal context"),
    "distributed": ("dask", "tasks will take their caller's client for their own"),
    "numpy": ("numpy", "its `errstate` will not reach tasks"),
    "sniffio": ("sniffio", "tasks will take their caller's event loop for their own"),
    "torch": ("torch", "its grad mode, autocast and devices will not reach tasks"),
    "trio": ("trio", "guards will leak into its other tasks"),
}
_OTHER_PROCESSES = {
    "opentelemetry.context": ("opentelemetry.version", "its span will not reach other processes"),
    "opentelemetry.sdk.trace": ("opentelemetry.version", compatibility.SPANS),
    "structlog.contextvars": ("structlog", "its bound variables will not reach other processes"),
}


def register() -> None:
    for module, details in _EVERY_TASK.items():
        libraries.dormant[module] = partial(_activate, module, *details)
    for module, details in _OTHER_PROCESSES.items():
        libraries.dormant_until_export[module] = partial(_activate, module, *details)


def _activate(module: str, versioned: str, loss: str) -> None:
    with compatibility.checking(versioned, loss):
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
            case "opentelemetry.sdk.trace":
                from towline.guards.integrations.opentelemetry_sdk import activate
            case "sniffio":
                from towline.guards.integrations.sniffio import activate
            case "structlog.contextvars":
                from towline.guards.integrations.structlog import activate
            case "torch":
                from towline.guards.integrations.torch import activate
            case "trio":
                from towline.guards.integrations.trio import activate
        activate()
