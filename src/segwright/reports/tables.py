"""Scores and findings as plain-text tables."""

from collections.abc import Sequence
from typing import Any

from segwright.errors import by, some
from segwright.metrics.object_scores import TITLES
from segwright.metrics.scores import Scores
from segwright.reports import finding_tables
from segwright.reports.finding_tables import between

_TITLES = {"dice": "Dice", "iou": "IoU", "surface_dice": "Surface Dice", "hd95": "HD95"}
_FEWEST_TO_COMPARE = 6  # with five, even a win in every case happens by chance once in sixteen times


def class_table(scores: Scores) -> str:
    """A row for each class, their mean, and a note on whatever the means leave out."""
    if "headline" in scores:
        parts = (finding_tables.overall, finding_tables.by_class, finding_tables.confusion, finding_tables.compared)
        return "\n\n".join(
            [*(aligned(rows, 1) for part in parts if (rows := part(scores))), "\n".join(finding_tables.notes(scores))]
        )

    def ends(row: Scores) -> list[str]:
        return [between(row.get("dice_interval"), ".3f")] * bool(scores.get("dice_interval"))

    rows = [[name, str(row["cases"]), *_cells(row, scores), *ends(row)] for name, row in scores["classes"].items()]
    titles = ["Class", "Cases", *_titles(scores), *["Dice, 95% interval"] * len(ends(scores))]
    table = aligned([titles, *rows, ["mean", "", *_cells(scores["mean"], scores), *ends(scores)]], 1)
    return "\n".join(
        [table, *score_notes(scores), *(["", _object_table(scores["objects"])] if "objects" in scores else ())]
    )


def _object_table(objects: Scores) -> str:
    rows = [[title, _number(objects[key]), between(objects["intervals"][key], ".3f")] for key, title in TITLES.items()]
    columns = 2 + any(objects["intervals"].values())
    table = aligned([row[:columns] for row in (["Objects", "Mean", "95% interval"], *rows)], 1)
    counts = (
        f"{objects['true']} true, {objects['predicted']} predicted, {objects['matched']['0.5']} matched at IoU 0.5."
    )
    return f"{table}\n{counts} Accuracy is TP / (TP + FP + FN)."


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def comparison_table(comparison: Scores) -> str:
    rows = [
        [
            name,
            str(r["cases"]),
            f"{r['difference']:+.4f}",
            between(r["interval"], "+.4f"),
            str(r["better"]),
            str(r["worse"]),
        ]
        for name, r in (*comparison["classes"].items(), ("mean", comparison["mean"]))
        if r["cases"]
    ]
    table = aligned(
        [
            [
                "Class",
                "Cases",
                f"{comparison.get('measure', 'Dice')}, first - other",
                "95% interval",
                "Better",
                "Worse",
            ],
            *rows,
        ],
        1,
    )
    return f"{table}\n{verdict_of_comparison(comparison)}"


def verdict_of_comparison(comparison: Scores) -> str:
    mean, (ours, theirs) = comparison["mean"], comparison["invented"]
    if mean["cases"] < _FEWEST_TO_COMPARE:
        verdict = f"{mean['cases']} case(s) are too few to tell the two apart."
    elif mean["interval"][0] <= 0 <= mean["interval"][1]:
        verdict = "These cases do not tell the two apart: the interval holds 0."
    else:
        verdict = f"The {'first' if mean['interval'][0] > 0 else 'other'} predictions are better on these cases."
    if ours or theirs:
        verdict += f" Apart from that, the first invent a class {ours} time(s), and the other {theirs}."
    return verdict


def score_notes(scores: Scores) -> list[str]:
    """What the means leave out."""
    notes = []
    if any(row["cases"] < len(scores["cases"]) for row in scores["classes"].values()):
        notes.append("Where a class is in neither the truth nor the prediction, that case is left out of its mean.")
    if any("drawn" in row for case in scores["cases"].values() for row in case["classes"].values()):
        notes.append("Each case is scored only on the classes that were drawn in it.")
    also = ", and HD95 leaves them out" if "hd95" in scores["mean"] else ""
    for kind in ("missed", "invented"):
        if counts := [
            f"{name} (in {row[kind]} of {row['cases']})" for name, row in scores["classes"].items() if row[kind]
        ]:
            notes.append(f"Wholly {kind}: {some(counts)}. Those cases count as Dice 0{also}.")
    if scores["unit"] == "voxel":
        notes.append("Distances are in voxels where the files state no voxel size. --spacing gives one.")
    return notes


def case_table(scores: Scores) -> str:
    if "headline" in scores:
        return aligned(finding_tables.by_case(scores, list(scores["cases"])), 1)
    if "objects" in scores:
        keys = ("accuracy_50", "ap75", "adapted_rand_error", "voi_split", "voi_merge")
        each = ((name, case["objects"]) for name, case in scores["cases"].items())
        rows = [[name, str(r["true"]), str(r["predicted"]), *(_number(r[key]) for key in keys)] for name, r in each]
        return aligned([["Case", "True", "Predicted", *(TITLES[key] for key in keys)], *rows], 1)
    rows = [
        [case, name, *_cells(row, scores)]
        for case, result in scores["cases"].items()
        for name, row in result["classes"].items()
        if row["dice"] is not None
    ]
    return aligned([["Case", "Class", *_titles(scores)], *rows], 2)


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
    table = aligned([["Class", "Value", "Cases", "Share"], *rows], 2)
    if summary["task"] == "classify":
        table = aligned([["Class", "Cases"], *([row[0], row[2]] for row in rows)], 1)
    elif marks := summary.get("marks"):
        each = [[name, row[2], str(marks["classes"][name])] for name, row in zip(summary["classes"], rows, strict=True)]
        table = aligned([["Class", "Cases", "Boxes" if summary["task"] == "detect" else "Points"], *each], 1)
        table += "\nA case has {} to {}, and {} in the median.".format(*(marks["a_case"][n] for n in (0, 2, 1)))
    elif objects := summary.get("objects"):
        least, median, most = objects["voxels"]
        table = (
            f"Objects: {objects['count']}, of {least} to {most} voxels, and {median} in the median. "
            "If the values are classes, give --task semantic."
        )
    return (
        f"Task: {summary['task']}\nCases: {summary['cases']}, {summary['dims']}D\nChannels: {channels}\n"
        f"Shape ({axes}): {spread('shape')}\n"
        f"Spacing ({axes}): {spacing}\n\n{table}"
    )


def _titles(scores: Scores) -> list[str]:
    return [_TITLES[metric] + f" ({scores['unit']})" * (metric == "hd95") for metric in scores["mean"]]


def _cells(row: Scores, scores: Scores) -> list[str]:
    return ["-" if row[m] is None else format(row[m], ".3g" if m == "hd95" else ".4f") for m in scores["mean"]]


def aligned(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )
