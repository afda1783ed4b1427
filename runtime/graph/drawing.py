"""A graph as Mermaid's text, and as an SVG picture."""

from __future__ import annotations

import html
import re
import statistics
from collections.abc import Iterator

from towline.executors.pool import pool_state
from towline.graph.nodes import NodeSpec

MOST_DRAWN = 500
_LETTER, _HEIGHT, _ROW, _GAP = 8, 30, 70, 20  # pixels


def _label(node: NodeSpec) -> str:
    on = node.placement and node.placement.on
    text = node.name.rpartition("<locals>.")[2] + (
        f" on {on if isinstance(on, str) else pool_state(on).name}" if on else ""
    )
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _edges(node: NodeSpec) -> Iterator[tuple[NodeSpec, bool]]:
    """Each with whether a value passes along it."""
    yield from ((other, True) for other in node.inputs)
    yield from ((other, False) for other in node.after)


def mermaid(nodes: list[NodeSpec]) -> str:
    lines = ["flowchart TD"]
    for node in nodes:
        # Mermaid gives meaning to quotes, HTML and Markdown, so all but plain letters are coded.
        text = re.sub(r"[^\w .,]|__", lambda m: "".join(f"#{ord(c)};" for c in m[0]), _label(node))
        lines.append(f"    n{node.index}" + (f'["{text}"]' if node.fn else f'(["{text}"])'))
    for node in nodes:
        for other, has_value in _edges(node):
            lines.append(f"    n{other.index} {'-->' if has_value else '-.->'} n{node.index}")
    return "\n".join(lines) + "\n"


def _layout(nodes: list[NodeSpec]) -> tuple[dict[object, tuple[float, float]], float, float]:
    """The centre of each node, and of each point where an edge (from, to, row) crosses a row."""
    depth: dict[NodeSpec, int] = {}
    rows: list[list[tuple[object, list[object], float]]] = []  # what, what is above it, width
    for node in nodes:
        depth[node] = max((depth[other] + 1 for other, _ in _edges(node)), default=0)
        rows += [[] for _ in range(depth[node] + 1 - len(rows))]
        above: list[object] = []
        for other, _ in _edges(node):
            last: object = other
            for row in range(depth[other] + 1, depth[node]):
                rows[row].append(((other, node, row), [last], 0))
                last = other, node, row
            above.append(last)
        rows[depth[node]].append((node, above, _width(node)))
    spans = [sum(width + _GAP for _, _, width in row) + _GAP for row in rows]
    total = max(spans, default=0)
    centres: dict[object, tuple[float, float]] = {}
    for index, (members, span) in enumerate(zip(rows, spans, strict=True)):
        members.sort(key=lambda item: statistics.fmean([centres[a][0] for a in item[1]] or [0]))
        left = (total - span) / 2 + _GAP
        for item, _, width in members:
            centres[item] = left + width / 2, _GAP + _HEIGHT / 2 + index * _ROW
            left += width + _GAP
    return centres, total, max(len(rows) - 1, 0) * _ROW + _HEIGHT + 2 * _GAP


def _width(node: NodeSpec) -> float:
    return _LETTER * len(_label(node)) + _GAP


def svg(nodes: list[NodeSpec]) -> str:
    if len(nodes) > MOST_DRAWN:
        raise ValueError(f"a picture holds {MOST_DRAWN} nodes, not {len(nodes)}; use to_mermaid()")
    centres, width, height = _layout(nodes)
    half = _HEIGHT / 2
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:g}" height="{height:g}" '
        'font-family="monospace" font-size="13" text-anchor="middle">',
        '<marker id="towline-tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" '
        'markerHeight="8" orient="auto"><path d="M0 0L8 4L0 8z" fill="#555"/></marker>',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for node in nodes:
        for other, has_value in _edges(node):
            x, y = centres[other]
            path = f"M{x:g} {y + half:g}"
            while y < centres[node][1]:
                row = round((y - _GAP - half) / _ROW) + 1
                to_x, to_y = centres.get((other, node, row), centres[node])
                middle = (y + to_y) / 2
                path += f"C{x:g} {middle:g} {to_x:g} {middle:g} {to_x:g} {to_y - half:g}"
                path += f"V{to_y + half:g}" if to_y < centres[node][1] else ""
                x, y = to_x, to_y
            dashes = "" if has_value else ' stroke-dasharray="4"'
            style = f'fill="none" stroke="#555" marker-end="url(#towline-tip)"{dashes}'
            parts.append(f'<path d="{path}" {style}/>')
    for node in nodes:
        (x, y), wide = centres[node], _width(node)
        style = 'rx="4" fill="#e3edfa"' if node.fn else f'rx="{half:g}" fill="#f6efd5"'
        box = f'x="{x - wide / 2:g}" y="{y - half:g}" width="{wide:g}" height="{_HEIGHT}"'
        parts.append(f'<rect {box} {style} stroke="#555"/>')
        parts.append(f'<text x="{x:g}" y="{y + 4:g}">{html.escape(_label(node))}</text>')
    return "\n".join([*parts, "</svg>\n"])
