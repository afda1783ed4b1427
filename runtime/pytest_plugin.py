"""towline's plugin for pytest, which pytest finds by its entry point."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator

import pytest


@pytest.fixture
def towline_inline() -> Iterator[None]:
    """Runs the test inside `towline.testing.inline()`."""
    from towline.testing import inline

    with inline():
        yield


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtestloop() -> Generator[None, None, None]:
    """A worker writes its coverage when it exits, and pytest-cov reports right after this."""
    yield
    coverage = sys.modules.get("coverage")
    if coverage and coverage.Coverage.current():
        from towline.executors.core.admission import all_pools

        for pool in list(all_pools):
            pool.backend.retire_idle_workers()
