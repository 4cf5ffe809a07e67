"""Lay the scores of masks out as tables, for the terminal, the report and the CSV file."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from segwright.errors import format_list
from segwright.evaluation.evaluator import Evaluator, judge_difference
from segwright.metrics.scores import Scores, absent_class_scores, mean_dice
from segwright.reports import page
from segwright.reports.palette import Legend
from segwright.reports.tables import format_interval, format_number, format_table

_SIDES = ("true", "predicted")
_MOST_CLASS_COLUMNS = 10
_LEAST_VOXEL_ML = 1e-7  # volumes of smaller voxels are given in cubic micrometres


def metric_title(metric: str, scores: Scores) -> str:
    """Return a column's title, with the unit, the tolerance, or the voxels that it is limited to."""
    if metric == "hd95":
        return f"HD95 ({scores['unit']})"
    if metric == "surface_dice":
        ends = dict.fromkeys(f"{tolerance:.3g}" for tolerance in scores["tolerance"])
        return f"Surface Dice ({' to '.join(ends)} {scores['unit']})"
    return mark_drawn("Dice", scores) if metric == "dice" else "IoU"


def mark_drawn(title: str, scores: Scores) -> str:
    """Return the title, with a note if only the drawn voxels are scored."""
    return f"{title} (drawn voxels)" if "drawn_share" in scores else title


def format_classes(scores: Scores) -> str:
    """Return a table with a row for each class and for their mean, and notes on what the means leave out."""
    rows = [["Class", "Cases", *_titles(scores), "Dice, 95% interval"]]
    mean = scores["mean"] | {"cases": "", "dice_interval": scores.get("dice_interval")}
    for name, row in [*scores["classes"].items(), ("mean", mean)]:
        rows.append([name, str(row["cases"]), *_cells(row, scores, ".4f"), format_interval(row.get("dice_interval"))])
    if not mean["dice_interval"]:
        rows = [row[:-1] for row in rows]
    return "\n".join([format_table(rows, 1), *_notes(scores)])


def format_cases(scores: Scores) -> str:
    """Return a table with a row for each class of each case."""
    rows = [
        [name, class_name, *_cells(row, scores, ".4f")]
        for name, case in scores["cases"].items()
        for class_name, row in case["classes"].items()
        if row["dice"] is not None
    ]
    return format_table([["Case", "Class", *_titles(scores)], *rows], 2)


def format_comparison(scores: Scores) -> list[str]:
    """Return the comparison as one text, or nothing if there is none."""
    if "comparison" not in scores:
        return []
    table = _comparison_table(scores["comparison"])
    return [f"{format_table([table.header, *table.rows], 1)}\n{_verdict(scores['comparison'])}"]


def csv_rows(scores: Scores, more: Callable[[Scores], Scores] = lambda case: {}) -> list[list[Any]]:
    """Return a header, and a row for each class of each case. `more` gives further columns from a case's scores."""

    def cells(name: str, class_name: str) -> Scores:
        case = scores["cases"][name]
        row = case["classes"].get(class_name) or absent_class_scores()
        cells = {"case": name, "class": class_name}
        for metric in scores["mean"] or ("dice", "iou"):
            cells[f"hd95_{scores['unit']}" if metric == "hd95" else metric] = row[metric]
        cells |= {f"{side}_voxels": row[f"{side}_voxels"] for side in _SIDES}
        # Volumes are blank for 2D images and unknown voxel sizes.
        cells |= {f"{side}_ml": case.get("voxel_ml") and row[f"{side}_voxels"] * case["voxel_ml"] for side in _SIDES}
        cells |= more(case)
        if "comparison" in scores:
            cells["other_dice"] = (
                scores["comparison"]["other"]["cases"][name]["classes"].get(class_name, {}).get("dice")
            )
        if "tolerance" in scores:
            cells[f"tolerance_{scores['unit']}"] = case["tolerance"]
        if "drawn_share" in scores:
            cells["drawn_share"] = case.get("drawn_share", 1)
        return cells

    header = list(cells(next(iter(scores["cases"])), ""))
    return [
        header,
        *(list(cells(name, key).values()) for name, case in scores["cases"].items() for key in case["classes"]),
    ]


def class_blocks(scores: Scores, legend: Legend) -> list[page.Block]:
    """Return the report's table of classes, with a note on how to read it."""
    header = ["Class", "Cases", metric_title("dice", scores), "95% interval", "0 to 1", *_titles(scores)[1:]]
    rows = []
    for name, row in sorted(scores["classes"].items(), key=lambda item: not item[1]["cases"]):
        dice, *others = _cells(row, scores, ".3f")
        interval = row.get("dice_interval")
        title = page.chip(legend.colours.get(name, "#000")) + name
        scale = page.bar(interval, row["dice"])
        rows.append([title, str(row["cases"]), page.bold(dice), format_interval(interval), scale, *others])
    note = (
        "Dice is the overlap of prediction and truth: 1 is perfect, and 0 is none. "
        "The interval shows how far the mean might move with other cases like these."
    )
    return [page.Table("classes", header, rows, sortable=True), page.Text(" ".join([note, *_notes(scores)]), "faint")]


def comparison_sections(scores: Scores, evaluator: Evaluator) -> list[page.Section]:
    """Return the report's section on the comparison, or nothing if there is none."""
    if "comparison" not in scores:
        return []
    comparison = scores["comparison"]
    title, first, _ = evaluator.headline(scores)
    _, other, _ = evaluator.headline(comparison["other"])
    text = page.bold(_verdict(comparison)) + (
        f" {title} is {format_number(first)} for these, the first, and {format_number(other)} for "
        "the other. The differences below are taken only where the truth holds the class."
    )
    return [
        page.Section([page.Text(text), _comparison_table(comparison)], "Against the other predictions", "comparison")
    ]


def case_cells(scores: Scores, name: str) -> list[tuple[str, str]]:
    """Return the title and the text of each cell in a case's row of the report."""
    case = scores["cases"][name]
    classes = case["classes"]
    scored = {key: row for key, row in classes.items() if row["dice"] is not None}
    cells = [(metric_title("dice", scores), format_number(mean_dice(case))), *difference_cells(scores, name)]
    if len(scores["classes"]) > _MOST_CLASS_COLUMNS:
        weakest = min(scored, key=lambda key: scored[key]["dice"], default="")
        cells += [("Weakest class", weakest), ("Its Dice", format_number(scored.get(weakest, {}).get("dice")))]
    elif len(scores["classes"]) > 1:
        cells += [(key, format_number(classes[key]["dice"])) for key in scores["classes"]]
    if "hd95" in scores["mean"]:
        distances = [row["hd95"] for row in scored.values()]
        mean = fmean(distances) if distances and None not in distances else None
        cells.append((metric_title("hd95", scores), format_number(mean, ".3g")))
    if len(scores["classes"]) == 1:
        (row,) = classes.values()
        cells += [_size_cell(scores, case, side, row[f"{side}_voxels"]) for side in _SIDES]
    return cells


def difference_cells(scores: Scores, name: str) -> list[tuple[str, str]]:
    """Return the cell of a case's difference from the other predictions, or nothing if there are none."""
    if "comparison" not in scores:
        return []
    return [("Difference from the other", format_number(scores["comparison"]["cases"][name], "+.3f"))]


def _size_cell(scores: Scores, case: Scores, side: str, voxels: int) -> tuple[str, str]:
    cases = scores["cases"].values()
    if not all(each.get("voxel_ml") for each in cases):
        return f"{side.capitalize()} (voxels)", str(voxels)
    unit, per_ml = ("mL", 1) if next(iter(cases))["voxel_ml"] > _LEAST_VOXEL_ML else ("\u00b5m\u00b3", 1e12)
    return f"{side.capitalize()} ({unit})", f"{voxels * case['voxel_ml'] * per_ml:.4g}"


def _comparison_table(comparison: Scores) -> page.Table:
    difference = f"{comparison.get('measure', 'Dice')}, first - other"
    rows = []
    for name, row in [*comparison["classes"].items(), ("mean", comparison["mean"])]:
        gap = [format_number(row["difference"], "+.4f"), format_interval(row["interval"], "+.4f")]
        rows.append([name, str(row["cases"]), *gap, str(row["better"]), str(row["worse"])])
    return page.Table("", ["Class", "Cases", difference, "95% interval", "Better", "Worse"], rows)


def _verdict(comparison: Scores) -> str:
    verdict = judge_difference(comparison["mean"]["cases"], comparison["mean"]["interval"])
    first, other = comparison["invented"]
    if first or other:
        verdict += f" Apart from that, the first invent a class {first} time(s), and the other {other}."
    return verdict


def _notes(scores: Scores) -> list[str]:
    notes = []
    if any(row["cases"] < len(scores["cases"]) for row in scores["classes"].values()):
        notes.append("Where a class is in neither the truth nor the prediction, that case is left out of its mean.")
    if any("drawn" in row for case in scores["cases"].values() for row in case["classes"].values()):
        notes.append("Each case is scored only on the classes that were drawn in it.")
    also = ", and HD95 leaves them out" if "hd95" in scores["mean"] else ""
    for kind in ("missed", "invented"):
        counts = [f"{name} (in {row[kind]} of {row['cases']})" for name, row in scores["classes"].items() if row[kind]]
        if counts:
            notes.append(f"Wholly {kind}: {format_list(counts)}. Those cases count as Dice 0{also}.")
    if "tolerance" in scores:
        notes.append("Surface Dice's tolerance is in its title. It is a voxel's size in plane, or --tolerance.")
    if scores["unit"] == "voxel":
        notes.append("Distances are in voxels where the files state no voxel size. --spacing gives one.")
    return notes


def _titles(scores: Scores) -> list[str]:
    return [metric_title(metric, scores) for metric in scores["mean"]]


def _cells(row: Scores, scores: Scores, form: str) -> list[str]:
    return [format_number(row[metric], ".3g" if metric == "hd95" else form) for metric in scores["mean"]]
