"""Scores and findings as plain-text tables."""

from collections.abc import Sequence
from typing import Any

from segwright.errors import by, some
from segwright.metrics.scores import Scores

_TITLES = {"dice": "Dice", "iou": "IoU", "surface_dice": "Surface Dice", "hd95": "HD95"}


def class_table(scores: Scores) -> str:
    """A row for each class, their mean, and a note on whatever the means leave out."""
    rows = [[name, str(row["cases"]), *_cells(row, scores)] for name, row in scores["classes"].items()]
    table = _aligned([["Class", "Cases", *_titles(scores)], *rows, ["mean", "", *_cells(scores["mean"], scores)]], 1)
    notes = []
    if any(row["cases"] < len(scores["cases"]) for row in scores["classes"].values()):
        notes.append("Where a class is in neither the truth nor the prediction, that case is left out of its mean.")
    also = ", and HD95 leaves them out" if "hd95" in scores["mean"] else ""
    for kind in ("missed", "invented"):
        if counts := [f"{name} in {row[kind]}" for name, row in scores["classes"].items() if row[kind]]:
            notes.append(f"Wholly {kind}: {some(counts)} case(s). Those count as Dice 0{also}.")
    if scores["unit"] == "voxel":
        notes.append("Distances are in voxels where the files state no voxel size. --spacing gives one.")
    return "\n".join([table, *notes])


def case_table(scores: Scores) -> str:
    rows = [
        [case, name, *_cells(row, scores)]
        for case, result in scores["cases"].items()
        for name, row in result["classes"].items()
        if row["dice"] is not None
    ]
    return _aligned([["Case", "Class", *_titles(scores)], *rows], 2)


def findings(checked: dict[str, Any]) -> str:
    """All that `check` found but the faults."""
    parts = [_data_summary(checked["summary"])] if checked["summary"] else []
    for key, title in (("notes", "Notes"), ("warnings", "Likely mistakes")):
        if checked[key]:
            parts.append("\n- ".join([f"{title}:", *checked[key]]))
    return "\n\n".join(parts)


def _data_summary(summary: dict[str, Any]) -> str:
    def spread(key: str) -> str:
        least, median, most = (by(values) for values in summary[key].values())
        return median if least == most else f"median {median}, from {least} to {most}"

    axes = ", ".join("zyx"[-summary["dims"] :])
    spacing = (
        f"{spread('spacing')} mm"
        if summary["unit"] == "mm"
        else "not stated, so sizes are in voxels. --set spacing=... gives it"
    )
    channels = some((f"{c['name']} (about {c['range'][0]:.4g} to {c['range'][1]:.4g})" for c in summary["channels"]), 8)
    rows = [
        [name, " + ".join(row["values"]), f"{row['cases']} of {summary['cases']}", f"{100 * row['share']:.3g}%"]
        for name, row in summary["classes"].items()
    ]
    return (
        f"Cases: {summary['cases']}, {summary['dims']}D\nChannels: {channels}\nShape ({axes}): {spread('shape')}\n"
        f"Spacing ({axes}): {spacing}\n\n{_aligned([['Class', 'Value', 'Cases', 'Share'], *rows], 2)}"
    )


def _titles(scores: Scores) -> list[str]:
    return [_TITLES[metric] + f" ({scores['unit']})" * (metric == "hd95") for metric in scores["mean"]]


def _cells(row: Scores, scores: Scores) -> list[str]:
    return ["-" if row[m] is None else format(row[m], ".3g" if m == "hd95" else ".4f") for m in scores["mean"]]


def _aligned(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )
