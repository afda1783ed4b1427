"""`python -m towline`: what this installation has and lacks, for bug reports."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import re
import sys
from collections.abc import Iterable
from importlib import metadata, util

from towline.executors.core.cpus import cgroup_quota, usable_cpus
from towline.guards.context import carriers, libraries
from towline.guards.cuda import devices
from towline.guards.errors import describe


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _python() -> str:
    gil = "on" if getattr(sys, "_is_gil_enabled", lambda: True)() else "off"
    return f"{platform.python_implementation()} {platform.python_version()}, GIL {gil}"


def _cpus() -> str:
    quota = "" if cgroup_quota() == float("inf") else f", cgroup quota {cgroup_quota():g}"
    return f"{usable_cpus()} usable of {os.cpu_count()}{quota}"


def _load_libraries() -> list[str]:
    """Import the libraries that have carriers, since only then are those active. The failures."""
    failures = []
    for name in ("torch", "cupy"):
        try:
            if util.find_spec(name):
                importlib.import_module(name)
        except Exception as error:
            failures.append(f"{name} ({describe(error)})")
    libraries.wake(launching=True)
    return failures


def _devices() -> str:
    try:
        return ", ".join(f"cuda:{index}" for index in range(devices.driver().count())) or "none"
    except Exception as error:  # a broken installation is what the report is for
        return f"none: {describe(error)}"


def _requirements() -> dict[str, list[str]]:
    """The distributions that each extra needs, with those of towline itself under ""."""
    needs: dict[str, list[str]] = {"": []}
    for line in (_version("towline") and metadata.requires("towline")) or ():
        name = re.split(r"[^\w.-]", line)[0]
        extra = re.search(r"""extra == ["'](.+?)["']""", line)
        if name != "towline":
            names = needs.setdefault(extra[1] if extra else "", [])
            names += [name, "distributed"] if "[distributed]" in line else [name]
    return needs


def _versions(names: Iterable[str]) -> str:
    return ", ".join(f"{name} {_version(name) or 'missing'}" for name in names)


def report() -> dict[str, str]:
    needs = _requirements()
    rows = {
        "towline": _version("towline") or "not installed",
        "python": _python(),
        "system": platform.platform(),
        "dependencies": _versions(needs.pop("")),
        "cpus": _cpus(),
    }
    if failures := _load_libraries():
        rows["cannot import"] = ", ".join(failures)
    rows["devices"] = _devices()
    rows["carriers"] = ", ".join(sorted(carrier.name for carrier in carriers.active)) or "none"
    rows |= {f"extra {extra}": _versions(names) for extra, names in sorted(needs.items())}
    missing = {extra for extra, names in needs.items() if not all(map(_version, names))}
    if not missing >= (cuda := {extra for extra in needs if extra.startswith("cuda")}):
        missing -= cuda  # they exclude each other
    rows["missing extras"] = ", ".join(f"towline[{extra}]" for extra in sorted(missing)) or "none"
    return rows


def main() -> None:
    argparse.ArgumentParser("python -m towline", description=__doc__).parse_args()
    for label, text in report().items():
        print(f"{label + ':':16}{' '.join(text.split())}")


if __name__ == "__main__":
    main()
