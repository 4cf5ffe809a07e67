"""Lay out line charts of a run's history, for SVG."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from segwright.reports.drawing import COLOURS

History = Sequence[Mapping[str, Any]]
Points = list[tuple[float, float]]
WIDTH = 280
HEIGHT = 140
_LINE_COLOURS = [colour for colour in dict.fromkeys(("#0072b2", "#d55e00", *COLOURS)) if colour != "#f0e442"]
_MAX_POINTS = 400


class Chart(NamedTuple):
    """A line chart, laid out for SVG."""

    title: str
    lines: list[tuple[str, str, str]]  # each line's name, colour and SVG `points` attribute
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def series(history: History, *keys: str) -> Points:
    """Return (step, value) for each log line that has a finite value under the nested `keys`."""
    points = [(line["step"], _look_up(line, keys)) for line in history]
    return [(step, value) for step, value in points if value is not None and math.isfinite(value)]


def logged_names(history: History, *keys: str) -> list[str]:
    """Return the names that occur under the nested `keys` in any log line."""
    return list(dict.fromkeys(name for line in history for name in _look_up(line, keys) or ()))


def chart(title: str, lines: Mapping[str, Points], colours: Mapping[str, str] | None = None) -> Chart | None:
    """Return a chart of the named lines, or None if all the lines are empty."""
    lines = {name: points[:: -(len(points) // _MAX_POINTS + 1)][::-1] for name, points in lines.items() if points}
    if not lines:
        return None
    all_points = np.concatenate(list(lines.values()))
    last_step = all_points[:, 0].max()
    y_ticks = find_ticks(all_points[:, 1].min(), all_points[:, 1].max())

    def x(step: float) -> float:
        return round(WIDTH * step / last_step, 1)

    def y(value: float) -> float:
        return round(HEIGHT * (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0]), 1)

    svg_lines = []
    for (name, points), colour in zip(lines.items(), cycle(_LINE_COLOURS), strict=False):
        text = " ".join(f"{x(step)},{y(value)}" for step, value in [points[0], *points])  # a lone point shows as a dot
        svg_lines.append((name, (colours or {}).get(name, colour), text))
    x_ticks = [(x(step), f"{step:,.0f}") for step in find_ticks(0, last_step) if step <= last_step and step % 1 == 0]
    return Chart(title, svg_lines, x_ticks, [(y(level), f"{level + 0:.4g}") for level in y_ticks])


def _look_up(value: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def find_ticks(low: float, high: float) -> list[float]:
    """Return round numbers that span the range."""
    min_gap = (high - low if high - low > 1e-3 * abs(high) else abs(high) or 1) / 4
    gap = min(gap for gap in 10.0 ** math.floor(math.log10(min_gap)) * np.array([1, 2, 5, 10]) if gap >= min_gap)
    first = math.floor(low / gap)
    return [float(count * gap) for count in range(first, max(math.ceil(high / gap), first + 1) + 1)]
