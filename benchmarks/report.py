"""Show results: on the terminal, and in the tables of the docs page, which is their only store."""

import os
import platform
import re
import subprocess

import psutil
from rows import OURS, Result

COLUMNS = ("row", "work", OURS, "others", "ratio", "target", "result")
Table = dict[str, list[str]]  # Row name -> its cells.


def terminal(suite: str, result: Result) -> str:
    lines = [f"{suite}/{result.row.name}: {result.row.work}"]
    lines += [f"  {name:<26}{_figure(result, name)}" for name in (OURS, *_others(result))]
    if (ratio := result.ratio()) is not None:
        lines.append(f"  ratio {ratio:.2f} to the best peer, {result.best_peer()}")
    lines += [f"  target {text}: {verdict}" for text, verdict in verdicts(result)]
    return "\n".join(lines)


def verdicts(result: Result) -> list[tuple[str, str]]:
    judged = []
    for target in result.row.targets:
        got = target.figure(result)
        word = "met" if got is not None and target.holds(got) else "missed"
        judged.append((target.text, word if got is None else f"{word} ({_number(got)})"))
    return judged


def cells(result: Result, remarks: list[str]) -> list[str]:
    ratio, judged = result.ratio(), verdicts(result)
    return [
        result.row.name,
        "; ".join([result.row.work, *remarks]),
        _figure(result, OURS),
        "<br>".join(f"{name}: {_figure(result, name)}" for name in _others(result)),
        "" if ratio is None else f"{ratio:.2f}",
        "<br>".join(text for text, _ in judged),
        "<br>".join(verdict for _, verdict in judged),
    ]


def read_table(page: str, suite: str) -> Table:
    found = _block(f"table:{suite}").search(page)
    lines = found[2].strip().splitlines()[2:] if found else []
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {row[0]: row for row in rows}


def write_table(page: str, suite: str, table: Table) -> str:
    if f"<!-- table:{suite} -->" not in page:
        page += f"\n## {suite.capitalize()}\n\n<!-- table:{suite} -->\n<!-- /table -->\n"
    rows = [COLUMNS, ["---"] * len(COLUMNS), *table.values()]
    return _fill(page, f"table:{suite}", "\n".join(f"| {' | '.join(row)} |" for row in rows))


def write_hardware(page: str, suites: set[str]) -> str:
    """The GPU's rows have a line of their own, since they are seldom from the others' machine."""
    if "gpu" in suites:
        query = [
            "nvidia-smi",
            "--query-gpu=name,driver_version",
            "--format=csv,noheader",
            "-i",
            "0",
        ]
        name, driver = subprocess.check_output(query, text=True).strip().split(", ")
        page = _fill(page, "hardware:gpu", f"{name}, driver {driver}. {hardware()}")
    return _fill(page, "hardware", hardware()) if suites - {"gpu"} else page


def hardware() -> str:
    model = platform.machine()
    if os.path.exists("/proc/cpuinfo"):
        with open("/proc/cpuinfo") as info:
            names = (line.partition(":")[2].strip() for line in info if "model name" in line)
            model = next(names, model)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"{model}, {cores} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, {platform.python_implementation()} {platform.python_version()}."
    )


def _others(result: Result) -> list[str]:
    return sorted((name for name in result.samples if name != OURS), key=result.median)


def _figure(result: Result, name: str) -> str:
    text = f"{_number(result.median(name))} {result.row.unit}"
    if len(result.samples[name]) > 1:
        text += f" ±{result.spread(name):.0%}"
    if (stall := result.worst_stall(name)) is not None:
        text += f", stall {_number(stall)} ms"
    return text


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _block(marker: str) -> re.Pattern[str]:
    kind = marker.partition(":")[0]
    return re.compile(f"(<!-- {re.escape(marker)} -->)(.*?)(<!-- /{kind} -->)", re.DOTALL)


def _fill(page: str, marker: str, text: str) -> str:
    return _block(marker).sub(lambda found: f"{found[1]}\n\n{text}\n\n{found[3]}", page)
