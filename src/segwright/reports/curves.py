"""Draw a run's history as line charts, and judge from it whether more time would help."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from segwright.reports.palette import COLOURS

History = Sequence[Mapping[str, Any]]
Points = list[tuple[float, float]]
WIDTH = 280
HEIGHT = 140
_LINE_COLOURS = [colour for colour in dict.fromkeys(("#0072b2", "#d55e00", *COLOURS)) if colour != "#f0e442"]
_MOST_CLASSES = 8
_MOST_POINTS = 400
_LARGE_GAIN = 0.03  # of pseudo-Dice
_SMALL_GAIN = 0.005
_FALL = 0.05
_NOTHING_LEARNT = 0.1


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


def dice_charts(history: History, colours: Mapping[str, str], *, on_drawn_voxels: bool) -> list[Chart | None]:
    """Return the charts of pseudo-Dice: its mean, and that of each class, whose colours are given."""
    title = "Pseudo-Dice (drawn voxels)" if on_drawn_voxels else "Pseudo-Dice"
    charts = [chart(f"{title} on validation patches", {"mean": series(history, "validation", "pseudo_dice")})]
    classes = {name: series(history, "validation", "pseudo_dice_by_class", name) for name in colours}
    weakest = sorted(filter(classes.get, classes), key=lambda name: classes[name][-1][1])
    lines = {name: classes[name] for name in weakest[:_MOST_CLASSES]}
    if len(classes) > _MOST_CLASSES:
        charts.append(chart(f"{title} by class: the weakest {_MOST_CLASSES}", lines))
    elif len(classes) > 1:
        charts.append(chart(f"{title} by class", lines, colours))
    return charts


def training_charts(history: History) -> list[Chart | None]:
    """Return the charts of the losses, the user's metrics, the learning rate, and what methods have logged."""
    names = partial(logged_names, history)
    phases = names("train")
    terms = dict.fromkeys(term for phase in phases for term in names("train", phase, "terms"))

    def losses(*keys: str) -> dict[str, Points]:
        lines = {
            f"training ({p})" if len(phases) > 1 else "training": series(history, "train", p, *keys) for p in phases
        }
        if f"{keys[-1]}_1" in terms:  # training weighs several outputs, and validation one, so they do not compare
            return lines
        return lines | {"validation": series(history, "validation", *keys)}

    return [
        chart("Loss", losses("loss")),
        *(chart(f"Loss term: {term}", losses("terms", term)) for term in terms),
        *(
            chart(f"Metric: {name}", {split: series(history, "metrics", split, name) for split in names("metrics")})
            for name in names("metrics", "train")
        ),
        chart(
            "Entropy of the search's choices, from 1 (undecided) to 0",
            {f"{cell} cell": series(history, "search", "entropy", cell) for cell in names("search", "entropy")},
        ),
        chart("Parameters", {"parameters": series(history, "parameters")}),
        chart("Learning rate", {phase: series(history, "train", phase, "lr") for phase in phases}),
        chart("Mean size of the gradient", {name: series(history, "gradients", name) for name in names("gradients")}),
    ]


def outlook(history: History) -> tuple[str, str]:
    """Return whether more time would help: the answer, and its grounds."""
    scores = series(history, "validation", "pseudo_dice")
    losses = series(history, "validation", "loss")
    if len(scores) < 3:
        return "It is too early to tell.", "The run was validated fewer than three times."
    end, last = scores[-1]
    halfway = float(np.interp(end / 2, *np.transpose(scores)))
    peak = max(score for _, score in scores)
    course = f"Over the second half of the run, pseudo-Dice went from {halfway:.3f} to {last:.3f}."
    gain = last - halfway
    if peak < _NOTHING_LEARNT:
        advice = "Hardly anything was learnt. If the labels are right, try far longer."
        return "Check the data first.", f"{course} {advice}"
    if peak - last >= _FALL:
        trained = [value for phase in history[-1]["train"] for _, value in series(history, "train", phase, "loss")]
        earlier, later = np.array_split(trained[len(trained) // 2 :], 2)
        fell = f"Pseudo-Dice fell from {peak:.3f} to {last:.3f}"
        if len(later) and later.mean() > earlier.mean():
            return "No: the training was unstable.", f"{fell}, and the training loss rose. Try a lower optimizer.lr."
        return "No: more cases would.", f"{fell} while the training loss went on falling."
    if losses:  # the steadier of the two. It holds Dice and cross-entropy, so it moves about twice as far
        before = float(np.interp(end / 2, *np.transpose(losses)))
        course = f"{course[:-1]}, and the validation loss from {before:.3f} to {losses[-1][1]:.3f}."
        gain = max(gain, (before - losses[-1][1]) / 2)
    gain = min(gain, 1 - last)
    if gain >= _LARGE_GAIN:
        return "Yes, probably.", f"{course} It was still improving: try a new run with three times the budget."
    if gain >= _SMALL_GAIN:
        return "A little.", f"{course} It is levelling off, and part of that gain comes from the falling learning rate."
    return "Probably not much.", f"{course} More cases or better labels are likelier to help."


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
