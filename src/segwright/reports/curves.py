"""A run's history as line charts, and what it says about more time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np

from segwright.reports.palette import COLOURS

History = Sequence[Mapping[str, Any]]
Points = list[tuple[float, float]]
WIDTH, HEIGHT = 280, 140
_LINE_COLOURS = (
    "#0072b2",
    "#d55e00",
    *(colour for colour in COLOURS if colour not in ("#0072b2", "#d55e00", "#f0e442")),
)
_MOST_CLASSES = 8
_MOST_POINTS = 400
_MUCH, _LITTLE, _FALL, _NOTHING_LEARNT = 0.03, 0.005, 0.05, 0.1


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[tuple[str, str, str]]
    """A name, a colour, and SVG's points."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def series(history: History, *keys: str) -> Points:
    """The step and the value of each line that has one under those keys."""
    points = []
    for line in history:
        value: Any = line
        for key in keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None and math.isfinite(value):
            points.append((line["step"], value))
    return points


def charts(history: History, colours: Mapping[str, str], *, drawn: bool = False) -> list[Chart]:
    """`colours` are the classes'. `drawn` says that only drawn voxels count."""
    score = "Pseudo-Dice" + " (drawn voxels)" * drawn

    def names(*keys: str) -> list[str]:
        found = [line.get(keys[0], {}) for line in history]
        for key in keys[1:]:
            found = [part.get(key, {}) for part in found]
        return list(dict.fromkeys(name for part in found for name in part))

    phases = names("train")

    def loss(*keys: str) -> dict[str, Points]:
        training = {"training" + f" ({p})" * (len(phases) > 1): series(history, "train", p, *keys) for p in phases}
        if f"{keys[-1]}_1" in terms:  # training weighs several outputs, and validation one, so they do not compare
            return training
        return training | {"validation": series(history, "validation", *keys)}

    classes = {name: series(history, "validation", "pseudo_dice_by_class", name) for name in colours}
    weakest = sorted((name for name in classes if classes[name]), key=lambda name: classes[name][-1][1])[:_MOST_CLASSES]
    terms = dict.fromkeys(term for phase in phases for term in names("train", phase, "terms"))
    found = [
        chart(f"{score} on validation patches", {"mean": series(history, "validation", "pseudo_dice")}),
        chart(
            f"{score} by class" + f": the weakest {_MOST_CLASSES}" * (len(classes) > _MOST_CLASSES),
            {name: classes[name] for name in weakest if len(classes) > 1},
            colours if len(classes) <= _MOST_CLASSES else {},
        ),
        chart(
            "Count on validation patches",
            {side: series(history, "validation", "counts", side) for side in ("predicted", "true")},
        ),
        chart("Loss", loss("loss")),
        *(chart(f"Loss term: {term}", loss("terms", term)) for term in terms),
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
    return list(filter(None, found))


def outlook(history: History) -> tuple[str, str]:
    """Whether more time would help: the answer, and its grounds."""
    scores, losses = series(history, "validation", "pseudo_dice"), series(history, "validation", "loss")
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
    if (gain := min(gain, 1 - last)) >= _MUCH:
        return "Yes, probably.", f"{course} It was still improving: try a new run with three times the budget."
    if gain >= _LITTLE:
        return "A little.", f"{course} It is levelling off, and part of that gain comes from the falling learning rate."
    return "Probably not much.", f"{course} More cases or better labels are likelier to help."


def chart(title: str, lines: Mapping[str, Points], colours: Mapping[str, str] | None = None) -> Chart | None:
    lines = {name: points[:: -(len(points) // _MOST_POINTS + 1)][::-1] for name, points in lines.items() if points}
    if not lines:
        return None
    every = np.concatenate(list(lines.values()))
    last, levels = every[:, 0].max(), _ticks(every[:, 1].min(), every[:, 1].max())

    def x(step: float) -> float:
        return round(WIDTH * step / last, 1)

    def y(value: float) -> float:
        return round(HEIGHT * (levels[-1] - value) / (levels[-1] - levels[0]), 1)

    drawn = [
        (
            name,
            (colours or {}).get(name, colour),
            " ".join(f"{x(a)},{y(b)}" for a, b in points * (1 + (len(points) == 1))),
        )
        for (name, points), colour in zip(lines.items(), cycle(_LINE_COLOURS), strict=False)
    ]
    steps = [(x(step), f"{step:,.0f}") for step in _ticks(0, last) if step <= last and step % 1 == 0]
    return Chart(title, drawn, steps, [(y(level), f"{level + 0:.4g}") for level in levels])


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    rough = (high - low if high - low > 1e-3 * abs(high) else abs(high) or 1) / 4
    gap = min(gap for gap in 10.0 ** math.floor(math.log10(rough)) * np.array([1, 2, 5, 10]) if gap >= rough)
    first = math.floor(low / gap)
    return [float(count * gap) for count in range(first, max(math.ceil(high / gap), first + 1) + 1)]
