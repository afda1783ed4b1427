"""A short run of `make soak`."""

import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_short_soak_loses_nothing(script):
    soak = Path(__file__).with_name("soak.py")
    done = script(
        f"""
        import os, sys

        os.execv(sys.executable, [sys.executable, {str(soak)!r}, "--tasks", "5000"])
    """,
        timeout=100,
    )
    assert "None lost" in done.stdout
    assert "WorkerCrashed" in done.stdout
    assert done.stderr == ""
