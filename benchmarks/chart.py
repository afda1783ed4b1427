"""Draw every stored row's ratio to its best peer, losses included."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from report import COLUMNS, Table

WIN, LOSS = "#2a7ab0", "#d1603d"


def draw(tables: dict[str, Table], path: Path) -> None:
    column = COLUMNS.index("ratio")
    ratios = {
        f"{suite}/{name}": max(float(cells[column]), 0.01)  # A log scale has no zero.
        for suite, table in tables.items()
        for name, cells in table.items()
        if cells[column]
    }
    if not ratios:
        return
    values = list(ratios.values())
    figure = Figure(figsize=(8, 1 + 0.26 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = [WIN if value >= 1 else LOSS for value in values]
    bars = axes.barh(list(ratios), [value - 1 for value in values], left=1, color=colours)
    axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    # On a log scale, twice as slow is as long a bar as twice as fast.
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(1, *values) / 1.6, max(1, *values) * 1.6)
    axes.set_ylim(len(values) - 0.4, -0.6)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("best peer / towline (above 1, towline wins)")
    axes.spines[["top", "right"]].set_visible(False)
    # No date and no random ids, so that equal figures give an equal file.
    with matplotlib.rc_context({"svg.hashsalt": "towline", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
