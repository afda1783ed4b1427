"""A library that is too old, or lacks a private name, costs one warning and breaks no launch."""

import importlib.util
import re
from pathlib import Path

import pytest

from towline.guards.context.compatibility import OLDEST

ROOT = Path(__file__).parents[2]
LAUNCHES = """
import towline
for on in ("thread", "process") * 2:
    assert towline.launch.options(on=on)(abs, -1).result() == 1
"""


def warnings_of(script, library, change, more=""):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    return script(f"import {library}\n{change}\n{LAUNCHES}\n{more}").stderr.splitlines()


@pytest.mark.parametrize(
    ("library", "loss"),
    [("numpy", "`errstate` will not reach tasks"), ("trio", "guards will leak")],
)
def test_an_old_version_is_named_once_with_what_is_lost_and_the_remedy(script, library, loss):
    (warning,) = warnings_of(script, library, f"{library}.__version__ = '0.9.1'")
    assert f"{library} 0.9.1 is older" in warning and loss in warning
    assert warning.endswith(f"Upgrade it to {OLDEST[library]} or later.")


@pytest.mark.parametrize(
    ("library", "change", "loss"),
    [
        ("trio", "del trio.lowlevel.add_instrument", "guards will leak"),
        ("cupy", "del cupy.cuda.get_current_stream", "device and streams will not reach"),
        (
            "distributed",
            "del distributed.worker._worker_cvar",
            "will take their caller's client",
        ),
        (
            "structlog",
            "structlog.contextvars.bind_contextvars = lambda **values: None",
            "bound variables will not reach other processes",
        ),
    ],
)
def test_so_is_a_name_that_has_gone(script, library, change, loss):
    (warning,) = warnings_of(script, library, change)
    assert "is not as towline expects" in warning and loss in warning


def test_the_rest_of_torchs_state_travels_when_one_part_cannot(script):
    still = """
with torch.no_grad():
    assert not towline.launch(torch.is_grad_enabled).result()
"""
    (warning,) = warnings_of(script, "torch", "del torch._C._is_any_autocast_enabled", still)
    assert "_is_any_autocast_enabled" in warning and "its autocast and default device" in warning


def test_a_task_may_end_a_span_that_cannot_be_sent_back(script):
    pytest.importorskip("opentelemetry.sdk")
    change = """
from opentelemetry import trace
from opentelemetry.sdk import trace as sdk
trace.set_tracer_provider(sdk.TracerProvider())
del sdk._Span
def work():
    trace.get_tracer("test").start_span("work").end()
"""
    more = 'towline.launch.options(on="process")(work).result()'
    (warning,) = warnings_of(script, "opentelemetry", change, more)
    assert "its spans from other processes will be lost" in warning


def test_a_library_that_only_workers_import_is_named_once_by_the_application(script):
    pytest.importorskip("trio")
    done = script("""
        import towline

        def age():
            import trio

            trio.__version__ = "0.9"

        for _ in range(2):
            with towline.ProcessPool(1) as pool:
                there = towline.launch.options(on=pool)
                there(age).result()
                there(lambda: towline.launch.options(on="thread")(int).result()).result()
    """)
    assert done.stderr.count("trio 0.9 is older") == 1


def test_the_installed_libraries_cause_no_warning(script):
    names = ["cupy", "distributed", "numpy", "sniffio", "structlog", "torch", "trio"]
    names += ["opentelemetry.sdk.trace", "scipy.special", "scipy.fft", "PIL.ImageFile", "sklearn"]
    names += ["django.conf", "jax", "loguru", "matplotlib", "polars", "sentry_sdk", "xarray"]
    found = [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    assert script(f"import {', '.join(found)}\n{LAUNCHES}").stderr == ""


def test_the_docs_the_checks_and_the_tested_versions_agree():
    def pins(name):
        text = (ROOT / "requirements" / name).read_text()
        return dict(re.findall(r"^([a-z]+)[-\w\[\],]*==(\d+\.\d+)", text, re.MULTILINE))

    tested = pins("oldest-fusion.txt") | pins("oldest.txt")
    section = (ROOT / "docs" / "reference.md").read_text().partition("## Oldest versions")[2]
    rows = re.findall(r"^\| `([a-z]+)[-\w]*` \| (\d+\.\d+)", section, re.MULTILINE)
    assert dict(rows) == {name: tested[name] for name in tested.keys() - {"nvidia"}}
    packages = {"sklearn": "scikit", "PIL": "pillow", "opentelemetry.version": "opentelemetry"}
    assert {packages.get(name, name): oldest for name, oldest in OLDEST.items()}.items() <= set(
        rows
    )
