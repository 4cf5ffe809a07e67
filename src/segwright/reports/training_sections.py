"""Make the sections of a report that show how a run trained, and judge whether more time would help."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from segwright.networks.structure import Cells
from segwright.reports.cell_diagrams import draw_cells
from segwright.reports.curves import Chart, History, Points, chart, logged_names, series
from segwright.reports.page import Block, Row, Section, Table, Text, bar, bold, code
from segwright.storage.paths import strip_folders

_MAX_CLASSES = 8
_LARGE_DICE_GAIN = 0.03
_LARGE_DICE_DROP = 0.05
_MIN_USEFUL_DICE = 0.1


def dice_charts(history: History, title: str, colours: Mapping[str, str]) -> list[Chart | None]:
    """Return the charts of pseudo-Dice under that title: its mean, and its value for each class in `colours`."""
    charts = [chart(f"{title} on validation batches", {"mean": series(history, "validation", "pseudo_dice")})]
    classes = {name: series(history, "validation", "pseudo_dice_by_class", name) for name in colours}
    weakest = sorted(filter(classes.get, classes), key=lambda name: classes[name][-1][1])
    lines = {name: classes[name] for name in weakest[:_MAX_CLASSES]}
    if len(classes) > _MAX_CLASSES:
        charts.append(chart(f"{title} by class: the weakest {_MAX_CLASSES}", lines))
    elif len(classes) > 1:
        charts.append(chart(f"{title} by class", lines, colours))
    return charts


def training_charts(history: History) -> list[Chart | None]:
    """Return the charts of the losses, the user's metrics, the learning rate, and what methods have logged."""
    names = partial(logged_names, history)
    phases = names("train")
    terms = dict.fromkeys(term for phase in phases for term in names("train", phase, "terms"))

    def losses(*keys: str) -> dict[str, Points]:
        title = "training ({})" if len(phases) > 1 else "training"
        lines = {title.format(phase): series(history, "train", phase, *keys) for phase in phases}
        if f"{keys[-1]}_1" in terms:  # training sums several outputs and validation has one: not comparable
            return lines
        return lines | {"validation": series(history, "validation", *keys)}

    charts = [chart("Loss", losses("loss")), *(chart(f"Loss term: {term}", losses("terms", term)) for term in terms)]
    for name in names("metrics", "train"):
        splits = {split: series(history, "metrics", split, name) for split in names("metrics")}
        charts.append(chart(f"Metric: {name}", splits))
    entropies = {f"{cell} cell": series(history, "search", "entropy", cell) for cell in names("search", "entropy")}
    charts.append(chart("Entropy of the search's choices, from 1 (undecided) to 0", entropies))
    charts.append(chart("Parameters", {"parameters": series(history, "parameters")}))
    charts.append(chart("Learning rate", {phase: series(history, "train", phase, "lr") for phase in phases}))
    gradients = {name: series(history, "gradients", name) for name in names("gradients")}
    return [*charts, chart("Mean size of the gradient", gradients)]


def outlook_section(history: History, name: str, note: str, *, held_out: bool) -> Section:
    """Return the section on whether more time would help. `note` says what the validation curve `name` shows."""
    if series(history, "validation", "loss") and not series(history, "validation", "pseudo_dice"):
        return Section([])  # a task without classes has no curve of a known scale
    answer, reason = outlook(history, name)
    if not held_out:
        reason += " That curve comes from training cases, so it cannot show overfitting."
    return Section([Text(bold(answer) + f" {reason}"), Text(note, "faint")], "Would more time help?", "outlook")


def outlook(history: History, name: str) -> tuple[str, str]:
    """Return whether more time would help: the answer, and the reason. `name` names the validation curve."""
    scores = series(history, "validation", "pseudo_dice")
    losses = series(history, "validation", "loss")
    if len(scores) < 3:
        return "It is too early to tell.", "The run was validated fewer than three times."
    end, last = scores[-1]
    halfway = float(np.interp(end / 2, *np.transpose(scores)))
    peak = max(score for _, score in scores)
    trend = f"{name} went from {halfway:.3f} to {last:.3f} over the second half of the run."
    gain = last - halfway
    if peak < _MIN_USEFUL_DICE:
        return "Check the data first.", f"{trend} Hardly anything was learnt. If the labels are right, try far longer."
    if peak - last >= _LARGE_DICE_DROP:
        trained = [value for phase in history[-1]["train"] for _, value in series(history, "train", phase, "loss")]
        earlier, later = np.array_split(trained[len(trained) // 2 :], 2)
        fell = f"{name} fell from {peak:.3f} to {last:.3f}"
        if len(later) and later.mean() > earlier.mean():
            return "No: the training was unstable.", f"{fell}, and the training loss rose. Try a lower optimizer.lr."
        return "No: more cases would.", f"{fell} while the training loss went on falling."
    if losses:  # the loss is steadier than Dice. As Dice plus cross-entropy, it moves about twice as far
        before = float(np.interp(end / 2, *np.transpose(losses)))
        trend = f"{trend[:-1]}, and the validation loss from {before:.3f} to {losses[-1][1]:.3f}."
        gain = max(gain, (before - losses[-1][1]) / 2)
    gain = min(gain, 1 - last)
    if gain >= _LARGE_DICE_GAIN:
        return "Yes, probably.", f"{trend} It was still improving: try a new run with three times the budget."
    reason = "It levels off in any run, as the learning rate falls. Only a run with a larger budget shows the limit."
    return "The curve cannot tell.", f"{trend} {reason}"


def structure_section(history: History, cells: Cells) -> Section:
    """Return the section on how the network grew, or on the cells that a search found."""
    blocks: list[Block] = [Text(event) for line in history for event in line.get("events", ())]
    diagrams = draw_cells(cells)
    if diagrams:
        note = "Each numbered node sums the edges that reach it from the left. A cell puts out all, side by side."
        blocks += [Row(diagrams), Text(note, "faint")]
    return Section(blocks, "How the network changed", "structure")


def curve_section(charts: Iterable[Chart | None]) -> Section:
    """Return the section that shows the charts, skipping any None."""
    non_empty = list(filter(None, charts))
    return Section([Row(non_empty)] if non_empty else [], "Curves, by step", "curves")


def plan_section(rows: Iterable[tuple[str, str, str]]) -> Section:
    """Return the table of each setting, its value and its reason."""
    cells = [[key, code(strip_folders(value)), strip_folders(reason)] for key, value, reason in rows]
    return Section([Table("", ["Setting", "Value", "Reason"], cells, style="words")], "The plan, and why", "plan")


def time_section(history: History, total: float) -> Section:
    """Return the table of the time that each stage of a run took. For an unfinished run, pass a `total` of 0."""
    if not history:
        return Section([])
    steps = np.diff([line["step"] for line in history], prepend=0)
    step_time = steps * [line["step_seconds"] for line in history]
    data = steps @ [sum(phase["data_seconds"] for phase in line["train"].values()) for line in history]
    start = history[0]["elapsed_seconds"] - step_time[0]
    parts = {
        "Starting, reading and planning": start,
        "Training steps": step_time.sum() - data,
        "Preparing batches": data,
        "Validation, logs, saving and any restarts": history[-1]["elapsed_seconds"] - start - step_time.sum(),
    }
    if total:
        parts["Scoring whole cases"] = total - history[-1]["elapsed_seconds"]
    parts = {name: max(seconds, 0) for name, seconds in parts.items()}
    whole = sum(parts.values()) or 1
    rows = [[name, f"{part:,.1f} s", f"{part / whole:.0%}", bar((0, part / whole))] for name, part in parts.items()]
    return Section([Table("", [], rows)], "Where the time went", "time")
