"""`python -m towline`."""

from importlib.metadata import version

from towline.executors.core.cpus import usable_cpus

RUN = "import runpy; runpy.run_module('towline', run_name='__main__')"


def report(script, *setup):
    lines = script("\n".join([*setup, RUN])).stdout.splitlines()
    return {label: text.strip() for label, text in (line.split(":", 1) for line in lines)}


def test_it_reports_cpus_devices_and_carriers(script):
    rows = report(
        script,
        "import sys, towline.testing; sys.modules['torch'] = sys.modules['cupy'] = None",
        "devices = towline.testing.simulated_devices(2); devices.__enter__()",
    )
    assert rows["towline"] == version("towline")
    assert f"anyio {version('anyio')}" in rows["dependencies"]
    assert rows["cpus"].startswith(f"{usable_cpus()} usable")
    assert rows["devices"] == "cuda:0, cuda:1"
    assert rows["carriers"] == "cuda.device, cuda.streams"


def test_it_names_missing_extras_and_survives_broken_libraries(script, tmp_path):
    for name in ("torch", "cupy"):
        (tmp_path / f"{name}.py").write_text("raise OSError('no such\\nlibrary')")
    rows = report(
        script,
        "from importlib import metadata; real = metadata.version",
        "metadata.version = lambda n: real(n + '-absent' * n.startswith(('cupy', 'llvm')))",
    )
    assert "torch (OSError: no such library)" in rows["cannot import"]
    assert rows["devices"].startswith("none: ")
    assert "llvmlite missing" in rows["extra fusion"]
    missing = set(rows["missing extras"].split(", "))
    assert missing >= {"towline[cuda12]", "towline[cuda13]", "towline[fusion]"}
