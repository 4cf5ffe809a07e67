"""Scores as plain-text tables."""

from collections.abc import Sequence

from segwright.errors import format_list
from segwright.metrics.object_scores import TITLES
from segwright.metrics.scores import Scores
from segwright.reports import finding_tables
from segwright.reports.caveats import caveats_of, scope_of
from segwright.reports.finding_tables import FEWEST_TO_COMPARE, between, number

_TITLES = {"dice": "Dice", "iou": "IoU", "surface_dice": "Surface Dice", "hd95": "HD95"}
_DRAWN = " (drawn voxels)"


def class_table(scores: Scores) -> str:
    """A row for each class, their mean, a note on whatever the means leave out, and last the caveats."""
    caveats = ["Warning: " * caveat.is_warning + caveat.text for caveat in caveats_of(scores)]
    return "\n".join([_class_table(scores), *caveats])


def validation_heading(scores: Scores) -> str:
    """Return the line that introduces a run's scores."""
    scope = scope_of(scores)
    return f"Scores on {len(scores['cases'])} whole case(s) ({scores['split']})" + (f" [{scope}]:" if scope else ":")


def _class_table(scores: Scores) -> str:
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
    return "\n".join([table, *score_notes(scores), *(["", _object_table(scores)] if "objects" in scores else ())])


def _object_table(scores: Scores) -> str:
    objects = scores["objects"]
    rows = [[title, _number(objects[key]), between(objects["intervals"][key], ".3f")] for key, title in TITLES.items()]
    columns = 2 + any(objects["intervals"].values())
    header = ["Objects" + _DRAWN * ("drawn_share" in scores), "Mean", "95% interval"]
    table = aligned([row[:columns] for row in (header, *rows)], 1)
    counts = (
        f"{objects['true']} true, {objects['predicted']} predicted, {objects['matched']['0.5']} matched at IoU 0.5."
    )
    return f"{table}\n{counts} Accuracy is TP / (TP + FP + FN)."


def _number(value: float | None) -> str:
    return number(value, ".4f")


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
    if mean["cases"] < FEWEST_TO_COMPARE:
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
            notes.append(f"Wholly {kind}: {format_list(counts)}. Those cases count as Dice 0{also}.")
    if "tolerance" in scores:
        notes.append("Surface Dice's tolerance is in its title. It is a voxel's size in plane, or --tolerance.")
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


def _titles(scores: Scores) -> list[str]:
    return [metric_title(metric, scores) for metric in scores["mean"]]


def metric_title(metric: str, scores: Scores) -> str:
    """Return a column's title, with the unit, the tolerance, or the voxels that it is limited to."""
    if metric == "hd95":
        return f"HD95 ({scores['unit']})"
    if metric == "surface_dice":
        ends = dict.fromkeys(f"{tolerance:.3g}" for tolerance in scores["tolerance"])
        return f"Surface Dice ({' to '.join(ends)} {scores['unit']})"
    return _TITLES[metric] + _DRAWN * (metric == "dice" and "drawn_share" in scores)


def _cells(row: Scores, scores: Scores) -> list[str]:
    return [number(row[m], ".3g" if m == "hd95" else ".4f") for m in scores["mean"]]


def aligned(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in rows
    )
