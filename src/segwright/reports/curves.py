"""Lay out line charts of a run's history, and diagrams of a searched network's cells, for SVG."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from segwright.networks.structure import Cells
from segwright.reports.drawing import COLOURS

History = Sequence[Mapping[str, Any]]
Points = list[tuple[float, float]]
WIDTH = 280
HEIGHT = 140
_LINE_COLOURS = [colour for colour in dict.fromkeys(("#0072b2", "#d55e00", *COLOURS)) if colour != "#f0e442"]
_MOST_POINTS = 400
_INPUTS = {"down": ("older", "previous"), "up": ("skip", "coarser")}
_GAP = 130  # pixels
_LEFT = 40
_MIDDLE = 100
_RISE = 22


class Chart(NamedTuple):
    """A line chart, laid out for SVG."""

    title: str
    lines: list[tuple[str, str, str]]  # a name, a colour, and SVG's points
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def series(history: History, *keys: str) -> Points:
    """Return the step and the value of each line of the log that has a finite value under those nested keys."""
    points = [(line["step"], _look_up(line, keys)) for line in history]
    return [(step, value) for step, value in points if value is not None and math.isfinite(value)]


def logged_names(history: History, *keys: str) -> list[str]:
    """Return the names that any line of the log has under those nested keys."""
    return list(dict.fromkeys(name for line in history for name in _look_up(line, keys) or ()))


def chart(title: str, lines: Mapping[str, Points], colours: Mapping[str, str] | None = None) -> Chart | None:
    """Return a chart of the named lines, or None if none has a point."""
    lines = {name: points[:: -(len(points) // _MOST_POINTS + 1)][::-1] for name, points in lines.items() if points}
    if not lines:
        return None
    every = np.concatenate(list(lines.values()))
    last = every[:, 0].max()
    levels = _ticks(every[:, 1].min(), every[:, 1].max())

    def x(step: float) -> float:
        return round(WIDTH * step / last, 1)

    def y(value: float) -> float:
        return round(HEIGHT * (levels[-1] - value) / (levels[-1] - levels[0]), 1)

    drawn = []
    for (name, points), colour in zip(lines.items(), cycle(_LINE_COLOURS), strict=False):
        text = " ".join(f"{x(step)},{y(value)}" for step, value in [points[0], *points])  # a lone point shows as a dot
        drawn.append((name, (colours or {}).get(name, colour), text))
    steps = [(x(step), f"{step:,.0f}") for step in _ticks(0, last) if step <= last and step % 1 == 0]
    return Chart(title, drawn, steps, [(y(level), f"{level + 0:.4g}") for level in levels])


def _look_up(value: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _ticks(low: float, high: float) -> list[float]:
    """Return round numbers that span the range."""
    rough = (high - low if high - low > 1e-3 * abs(high) else abs(high) or 1) / 4
    gap = min(gap for gap in 10.0 ** math.floor(math.log10(rough)) * np.array([1, 2, 5, 10]) if gap >= rough)
    first = math.floor(low / gap)
    return [float(count * gap) for count in range(first, max(math.ceil(high / gap), first + 1) + 1)]


class Diagram(NamedTuple):
    """One cell, laid out for SVG."""

    title: str
    size: tuple[int, int]
    nodes: list[tuple[float, float, str]]
    edges: list[tuple[str, float, float, str]]  # SVG's path, and the position and the text of its label


def draw_cells(cells: Cells) -> list[Diagram]:
    """Return a diagram of each cell that has nodes: inputs on the left, nodes in a row, and an arc for each edge."""
    diagrams = []
    for cell, inputs in cells:
        if not inputs:
            continue
        first, second = _INPUTS[cell]
        nodes: list[tuple[float, float, str]] = [(_LEFT, _MIDDLE - 40, first), (_LEFT, _MIDDLE + 40, second)]
        edges = []
        for index, node in enumerate(inputs, 1):
            x1 = _LEFT + _GAP * index
            nodes.append((x1, _MIDDLE, str(index + 1)))
            for name, source in node:
                x0, y0, _ = nodes[source]
                bend = (1 if source % 2 else -1) * _RISE * min((x1 - x0) / _GAP - 1, 3)  # past the nodes between
                x = (x0 + x1) / 2
                y = (y0 + _MIDDLE) / 2
                edges.append((f"M{x0} {y0}Q{x} {y + 2 * bend} {x1} {_MIDDLE}", x, y + bend - 5, name))
        diagrams.append(Diagram(f"{cell.capitalize()} cell", (x1 + _LEFT, 2 * _MIDDLE), nodes, edges))
    return diagrams
