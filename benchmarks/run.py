"""Print towline beside its peers. With no arguments, run every row and write the docs."""

import argparse
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import report
from measure import RowFailed, measure
from rows import Result, load_suite, suite_names

PAGE = Path(__file__).resolve().parent.parent / "docs" / "benchmarks.md"


def store(results: list[tuple[str, Result]], remarks: list[str]) -> None:
    import chart  # matplotlib is needed only here.

    page = PAGE.read_text(encoding="utf-8")
    tables = {suite: report.read_table(page, suite) for suite in suite_names()}
    for suite, result in results:
        tables[suite][result.row.name] = report.cells(result, remarks)
    written = {suite for suite, _ in results}
    for suite in sorted(written):
        # In the suite's order, less the rows that it no longer has.
        tables[suite] = {n: tables[suite][n] for n in load_suite(suite) if n in tables[suite]}
        page = report.write_table(page, suite, tables[suite])
    PAGE.write_text(report.write_hardware(page, written), encoding="utf-8")
    chart.draw(tables, PAGE.with_suffix(".svg"))
    print(f"Wrote {PAGE} and its chart.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="*", help="part of SUITE/ROW; * is a wildcard")
    parser.add_argument("--quick", action="store_true", help="smaller sizes and fewer rounds")
    parser.add_argument("--write", action="store_true", help="update these rows in the docs")
    parser.add_argument("--torch", action="store_true", help="import torch before each row")
    parser.add_argument("--list", action="store_true", help="name the rows and stop")
    args = parser.parse_intermixed_args()

    # Only the suites that are named, if any, since another's peers may not be installed.
    named = {pattern.partition("/")[0] if "/" in pattern else "" for pattern in args.pattern}
    suites = sorted(named) if named and named <= set(suite_names()) else suite_names()
    rows = {f"{s}/{name}": (s, row) for s in suites for name, row in load_suite(s).items()}
    chosen: set[str] = set()
    for pattern in args.pattern or ["*"]:
        matches = {name for name in rows if fnmatchcase(name, f"*{pattern}*")}
        if not matches:
            parser.error(f"no row matches {pattern!r}; --list names them")
        chosen |= matches
    rows = {name: entry for name, entry in rows.items() if name in chosen}
    if args.list:
        print("\n".join(rows))
        return 0

    print(report.hardware(), end="\n\n", flush=True)
    results, missed, failed = [], [], []
    for name, (suite, row) in rows.items():
        try:
            result = measure(suite, row, quick=args.quick, torch=args.torch)
        except RowFailed as error:
            print(f"{name} failed: {error}", end="\n\n", flush=True)
            failed.append(name)
            continue
        print(report.terminal(suite, result), end="\n\n", flush=True)
        results.append((suite, result))
        if any(verdict.startswith("missed") for _, verdict in report.verdicts(result)):
            missed.append(name)

    print(f"{len(results) - len(missed)} of {len(rows)} rows met their targets.")
    for label, names in (("Missed", missed), ("Failed", failed)):
        if names:
            print(f"{label}: {', '.join(names)}")
    remarks = ["quick run"] * args.quick + ["torch loaded"] * args.torch
    if results and (args.write or not (args.pattern or remarks)):
        store(results, remarks)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
