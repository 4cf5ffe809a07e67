"""The tables of every score's statistics, and of a comparison, as CSV, Markdown and LaTeX."""

import re
from collections.abc import Sequence
from typing import Any

from segwright.metrics.scores import Scores
from segwright.reports.tables import format_interval, format_number

Rows = list[list[str]]
_TITLES = {
    "dice": "Dice",
    "iou": "IoU",
    "surface_dice": "Surface Dice",
    "hd95": "HD95 ({unit})",
    "assd": "Mean surface distance ({unit})",
    "sensitivity": "Sensitivity",
    "precision": "Precision",
    "volume_error": "Volume error (%)",
    "volume_difference_ml": "Volume difference (mL)",
    "lesion_sensitivity": "Lesion sensitivity",
    "lesion_f1": "Lesion F1",
    "false_positives": "False positives a scan",
    "lesion_dice": "Lesion-wise Dice",
    "cldice": "clDice",
    "accuracy_50": "Accuracy at IoU 0.5",
    "accuracy_75": "Accuracy at IoU 0.75",
    "accuracy": "Accuracy, mean of IoU 0.5 to 0.95",
    "ap75": "AP75",
    "voi_split": "VOI split",
    "voi_merge": "VOI merge",
    "panoptic_quality": "Panoptic quality",
    "precision_50": "Precision at IoU 0.5",
    "recall_50": "Recall at IoU 0.5",
    "f1_50": "F1 at IoU 0.5",
    "aji": "AJI",
    "adapted_rand_error": "Adapted Rand error",
}
_UNBOUNDED = ("hd95", "assd", "volume_error", "volume_difference_ml", "false_positives")
_LATEX = {
    **{letter: "\\" + letter for letter in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
}


def tabulate_statistics(scores: Scores) -> Rows:
    """Return a header, and a row for each class and score."""
    rows = [["Class", "Score", "Cases", "Mean ± SD", "95% interval", "Median", "Quartiles"]]
    for name, by_score in scores["statistics"].items():
        for score, row in by_score.items():
            form = _choose_form(score, row["mean"])
            mean = format_number(row["mean"], form) + ("" if row["sd"] is None else f" ± {row['sd']:{form}}")
            spread = [format_number(row["median"], form), format_interval([row["q1"], row["q3"]], form)]
            interval = format_interval(row["interval"], form)
            rows.append([name, _title(scores, name, score), str(row["cases"]), mean, interval, *spread])
    return rows


def tabulate_tests(scores: Scores) -> Rows:
    """Return a header, and a row for each class and score of a comparison."""
    rows = [["Class", "Score", "Cases", "First - other", "95% interval", "p", "p, corrected"]]
    for name, by_score in scores["comparison"]["statistics"].items():
        for score, row in by_score.items():
            form = "+" + _choose_form(score, row["difference"])
            difference = [format_number(row["difference"], form), format_interval(row["interval"], form)]
            p_values = ["<0.001" if row[key] < 0.001 else f"{row[key]:.3f}" for key in ("p", "p_holm")]
            rows.append([name, _title(scores, name, score), str(row["cases"]), *difference, *p_values])
    return rows


def list_csv_rows(statistics: Scores) -> list[dict[str, Any]]:
    """Return a row of unrounded numbers for each class and score."""
    rows = []
    for name, by_score in statistics.items():
        for score, row in by_score.items():
            low, high = row["interval"] or (None, None)
            figures = {key: value for key, value in row.items() if key != "interval"}
            rows.append({"class": name, "score": score, **figures, "interval_low": low, "interval_high": high})
    return rows


def format_markdown(rows: Rows, notes: Sequence[str]) -> str:
    """Return the table, with the notes below it."""

    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))

    header, *body = (f"| {' | '.join(map(escape, row))} |" for row in _blank_repeated_classes(rows))
    lines = [header, "|---|---|" + "---:|" * (len(rows[0]) - 2), *body]
    return "\n\n".join(["\n".join(lines), *map(escape, notes)]) + "\n"


def format_latex(rows: Rows, notes: Sequence[str]) -> str:
    """Return the table with the notes as its caption. It needs the package booktabs."""

    def escape(text: str) -> str:
        return "".join(_LATEX.get(letter, letter) for letter in " ".join(text.split()))

    lines = [r"\begin{table}", r"\centering\small", rf"\caption{{{escape(' '.join(notes))}}}"]
    lines += [rf"\begin{{tabular}}{{ll{'r' * (len(rows[0]) - 2)}}}", r"\toprule"]
    for index, row in enumerate(_blank_repeated_classes(rows)):
        if index and row[0]:
            lines.append(r"\midrule")
        lines.append(" & ".join(map(escape, row)) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}"]) + "\n"


def _blank_repeated_classes(rows: Rows) -> Rows:
    return [["" if index > 1 and row[0] == rows[index - 1][0] else row[0], *row[1:]] for index, row in enumerate(rows)]


def _choose_form(score: str, typical: float) -> str:
    return (
        ".2f"
        if score in _UNBOUNDED and abs(typical) >= 0.1
        else ".3f"
        if abs(typical) >= 1e-3 or not typical
        else ".2g"
    )


def _title(scores: Scores, name: str, score: str) -> str:
    title = _TITLES.get(score, score).format(unit=scores["unit"])
    return f"{title} at {format_tolerance(scores, name)}" if score == "surface_dice" else title


def format_tolerance(scores: Scores, name: str) -> str:
    """Return a class's tolerance of surface Dice, or its range over the cases, with the unit."""
    tolerances = [case["classes"][name].get("tolerance", case["tolerance"]) for case in scores["cases"].values()]
    span = " to ".join(dict.fromkeys(f"{end:.3g}" for end in (min(tolerances), max(tolerances))))
    return f"{span} {scores['unit']}"
