"""A Bland-Altman plot of each class's predicted and true volumes, as SVG."""

import math
from typing import NamedTuple

import numpy as np

from segwright.metrics.scores import Scores
from segwright.reports.curves import find_ticks
from segwright.reports.page import render_template
from segwright.volumes.box import Array

_WIDTH = 260
_HEIGHT = 180
_COLUMNS = 3
_LIMIT_IN_SDS = 1.96


class Panel(NamedTuple):
    """One class's plot. Positions are in pixels."""

    title: str
    points: list[tuple[float, float]]
    levels: list[tuple[float, str]]  # the bias, and then the limits of agreement
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def draw_bland_altman(scores: Scores) -> str:
    """Return the plot: each case's difference against its mean, with the bias and the 95% limits of agreement."""
    has_volumes = all(case["voxel_ml"] for case in scores["cases"].values())
    panels = []
    for name in scores["classes"]:
        rows = [(case["classes"][name], case["voxel_ml"] if has_volumes else 1) for case in scores["cases"].values()]
        sizes = [
            (row["predicted_voxels"] * unit, row["true_voxels"] * unit) for row, unit in rows if row["dice"] is not None
        ]
        if sizes:
            panels.append(_lay_out(name, *np.array(sizes, float).T))
    columns = max(min(len(panels), _COLUMNS), 1)
    layout = {"columns": columns, "rows": math.ceil(len(panels) / columns), "width": _WIDTH, "height": _HEIGHT}
    return render_template("bland_altman.svg", panels=panels, unit="mL" if has_volumes else "voxels", **layout)


def _lay_out(title: str, predicted: Array, true: Array) -> Panel:
    means = (predicted + true) / 2
    differences = predicted - true
    levels = {"bias": differences.mean()}
    if len(differences) > 1:
        spread = _LIMIT_IN_SDS * differences.std(ddof=1)
        levels |= {f"+{_LIMIT_IN_SDS} SD": levels["bias"] + spread, f"-{_LIMIT_IN_SDS} SD": levels["bias"] - spread}
    shown = [0, *differences, *levels.values()]
    x_ticks = find_ticks(means.min(), means.max())
    y_ticks = find_ticks(min(shown), max(shown))

    def x(value: float) -> float:
        return round(float(_WIDTH * (value - x_ticks[0]) / (x_ticks[-1] - x_ticks[0])), 1)

    def y(value: float) -> float:
        return round(float(_HEIGHT * (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0])), 1)

    return Panel(
        title=" ".join(title.split()),
        points=[(x(mean), y(difference)) for mean, difference in zip(means, differences, strict=True)],
        levels=[(y(value), f"{name}: {value:.3g}") for name, value in levels.items()],
        x_ticks=[(x(tick), f"{tick + 0:.6g}") for tick in x_ticks],
        y_ticks=[(y(tick), f"{tick + 0:.6g}") for tick in y_ticks],
    )
