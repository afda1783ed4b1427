"""What towline knows of other libraries' state: one file for each library.

This file is only the table. A library's file is imported after the application has imported that
library, so the application pays for no library that it does not use.
"""

from towline.guards.context import libraries


def register() -> None:
    libraries.dormant.update(
        {
            "cupy": _cupy,
            "decimal": _decimal,
            "distributed": _dask,
            "sniffio": _sniffio,
            "torch": _torch,
        }
    )
    libraries.dormant_until_export.update(
        {
            "numpy": _numpy,
            "opentelemetry.context": _opentelemetry,
            "structlog.contextvars": _structlog,
        }
    )


def _cupy() -> None:
    from towline.guards.integrations import cupy

    cupy.activate()


def _dask() -> None:
    from towline.guards.integrations import dask

    dask.activate()


def _decimal() -> None:
    from towline.guards.integrations import decimal

    decimal.activate()


def _numpy() -> None:
    from towline.guards.integrations import numpy

    numpy.activate()


def _opentelemetry() -> None:
    from towline.guards.integrations import opentelemetry

    opentelemetry.activate()


def _sniffio() -> None:
    from towline.guards.integrations import sniffio

    sniffio.activate()


def _structlog() -> None:
    from towline.guards.integrations import structlog

    structlog.activate()


def _torch() -> None:
    from towline.guards.integrations import torch

    torch.activate()
