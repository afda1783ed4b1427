"""Warning, once, about a library that is too old or lacks a private name that towline uses."""

from __future__ import annotations

import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

from towline.guards.context import back_channel
from towline.guards.errors import describe, log

# By the module that has the `__version__`. `make test-oldest` runs the tests on these.
OLDEST = {
    "PIL": "10.0",
    "asgiref": "3.8",
    "cupy": "13.0",
    "dask": "2025.4",
    "django": "4.2",
    "jax": "0.6",
    "joblib": "1.5",
    "llvmlite": "0.45",
    "loguru": "0.7",
    "matplotlib": "3.7",
    "numpy": "1.26",
    "opentelemetry.version": "1.25",
    "pandas": "2.0",
    "polars": "1.0",
    "scipy": "1.11",
    "sklearn": "1.3",
    "sniffio": "1.3",
    "structlog": "22.1",
    "torch": "2.4",
    "trio": "0.26",
    "xarray": "2024.7",
}

SPANS = "its spans from other processes will be lost"
LOGURU = "its records from other processes will not reach your sinks"

lost: set[str] = set()  # the `loss` of each check that has failed
_unreported: deque[str] = deque()
_warned: set[str] = set()
_too_old: set[str] = set()


def _version(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__version__", ""))


def is_older(module: str, than: str) -> bool:
    """False if the module does not say."""
    has, needs = ([*map(int, re.findall(r"\d+", text)[:2])] for text in (_version(module), than))
    return bool(has) and has < needs


@contextmanager
def checking(module: str, loss: str) -> Iterator[None]:
    """Around the code that first uses a library. An error there is noted, and goes no further.

    `loss` says what then does not work, as in "its grad mode will not reach tasks". The warning is
    left to `report`, since the caller may hold a lock.
    """
    failure = None
    try:
        yield
    except Exception as error:
        failure = describe(error)
        lost.add(loss)
    name = module.partition(".")[0]
    library = f"{name} {_version(module)}".strip()
    if is_older(module, OLDEST.get(module, "0")):
        if module not in _too_old:
            _too_old.add(module)
            _unreported.append(
                f"{library} is older than towline supports, so expect that {loss}. "
                f"Upgrade it to {OLDEST[module]} or later."
            )
    elif failure:
        _unreported.append(
            f"{library} is not as towline expects ({failure}), so {loss}. "
            f"Upgrade towline, or use an earlier {name}."
        )


def warn_later(text: str) -> None:
    """At the next `report`."""
    _unreported.append(text)


def check_version(module: str, feature: str) -> None:
    """For a feature that uses only public names of a library, or that fails loudly without them."""
    with checking(module, f"{feature} will fail"):
        pass
    report()


def require(owner: object, *paths: str) -> None:
    """Raise unless `owner` has these attributes, which may be dotted."""
    attrgetter(*paths)(owner)


def report() -> None:
    """Each worker makes the same checks, so the application is left to warn."""
    while _unreported:
        try:
            text = _unreported.popleft()
        except IndexError:
            return
        if channel := back_channel.current():
            channel.post(_warn, text)
        else:
            _warn(text)


def _warn(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        log().warning("%s", text)
