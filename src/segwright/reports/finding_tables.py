"""The scores of counts, boxes and classes as tables of text, for the terminal, the page and the sheet."""

from collections.abc import Sequence

from segwright.metrics.finding_scores import SHOWN_SCORE, goodness
from segwright.metrics.scores import Scores

Rows = list[list[str]]
"""The header first."""

TITLES = {
    "mae": "Mean absolute error",
    "rmse": "Root mean squared error",
    "bias": "Mean error, predicted - true",
    "components_mae": "Mean absolute error of the mask's components",
    "map50": "mAP50",
    "map": "mAP50-95",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "f1": "F1",
    "ap50": "AP50",
    "ap": "AP50-95",
    "recall": "Recall",
}
CASE_COLUMNS = {
    "count": ("true", "predicted", "error", "components"),
    "detect": ("true", "predicted", "matched", "f1"),
    "classify": ("true", "predicted", "probability_of_true"),
}
_MOST_CONFUSED = 30
FEWEST_TO_COMPARE = 6  # with five, even a win in every case happens by chance once in sixteen times


def overall(scores: Scores) -> Rows:
    rows = [[TITLES[key], number(value), between(scores["intervals"][key])] for key, value in scores["mean"].items()]
    return [["Measure", "Value", "95% interval"], *rows]


def by_class(scores: Scores) -> Rows:
    if not scores["classes"]:
        return []
    first, *others = ("ap50", "ap") if scores["task"] == "detect" else ("recall", "f1", "auc")
    rows = [
        [
            name,
            str(row["true"]),
            number(row[first]),
            between(row[f"{first}_interval"]),
            *(number(row[key]) for key in others),
        ]
        for name, row in scores["classes"].items()
    ]
    what = "True boxes" if scores["task"] == "detect" else "Cases"
    return [["Class", what, TITLES[first], "95% interval", *map(TITLES.__getitem__, others)], *rows]


def confusion(scores: Scores) -> Rows:
    if not 0 < len(table := scores.get("confusion", {})) <= _MOST_CONFUSED:
        return []
    return [["True \\ predicted", *table], *([name, *map(str, row.values())] for name, row in table.items())]


def ranked(scores: Scores) -> list[str]:
    """The cases, the worst first."""
    return sorted(scores["cases"], key=lambda name: goodness(scores["task"], scores["cases"][name]))


def cells(scores: Scores, name: str) -> list[str | float | None]:
    row = dict(scores["cases"][name])
    if scores["task"] == "count":
        row["error"] = row["predicted"] - row["true"]
    row["probability_of_true"] = row.get("probabilities", {}).get(row["true"])
    return [row[key] for key in CASE_COLUMNS[scores["task"]]]


def by_case(scores: Scores, names: Sequence[str]) -> Rows:
    header = ["Case", *(key.replace("_", " ").capitalize() for key in CASE_COLUMNS[scores["task"]])]
    form = ".1f" if scores["task"] == "count" else ".3f"
    return [
        header,
        *(
            [name, *(str(c) if isinstance(c, str | int) else number(c, form) for c in cells(scores, name))]
            for name in names
        ),
    ]


def compared(scores: Scores) -> Rows:
    if not (comparison := scores.get("comparison")):
        return []
    rows = [
        [
            TITLES[key],
            *(number(side["mean"][key]) for side in (scores, comparison["other"])),
            number(row["difference"], "+.3f"),
            between(row["interval"], "+.3f"),
        ]
        for key, row in comparison["mean"].items()
    ]
    return [["Measure", "First", "Other", "First - other", "95% interval"], *rows]


def notes(scores: Scores) -> list[str]:
    cases = scores["cases"].values()
    if scores["task"] == "count":
        said = [f"An image holds {sum(row['true'] for row in cases) / len(cases):.4g} objects on average."]
    elif scores["task"] == "detect":
        said = [
            "AP50 is the average precision of boxes that match at an IoU of 0.5: 1 is perfect. AP50-95 is its mean "
            f"over stricter matches. A case's own figures take the boxes that score {SHOWN_SCORE} or more."
        ]
    else:
        said = [f"Guessing their commonest class would have an accuracy of {scores['commonest']:.3f}."]
    if comparison := scores.get("comparison"):
        ends = comparison["mean"][scores["headline"]]["interval"]
        if len(cases) < FEWEST_TO_COMPARE or not ends or ends[0] <= 0 <= ends[1]:
            return [*said, "These cases do not tell the two predictions apart."]
        better = "first" if (ends[0] > 0) != (scores["task"] == "count") else "other"
        said.append(f"The {better} predictions are better on these cases.")
    return said


def number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def between(ends: Sequence[float] | None, form: str = ".3f") -> str:
    return f"{ends[0]:{form}} to {ends[1]:{form}}" if ends else "-"
