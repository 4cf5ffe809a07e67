"""`segwright evaluate`."""

from pathlib import Path
from typing import Any

from typer import Argument, Context, Option

from segwright.cli import options
from segwright.errors import InputError


def evaluate(
    context: Context,
    predictions: Path = Argument(help="A predicted mask or table, the folder that predict wrote, or a run."),
    truth: Path = Argument(help="The true label, a folder of them, or a data folder."),
    task: str | None = options.TASK,
    json_file: Path | None = Option(None, "--json", metavar="FILE", help="Also write all scores there."),
    report: Path | None = Option(None, metavar="FILE", help="Write a page with scores and pictures: report.html."),
    csv: Path | None = Option(None, metavar="FILE", help="Write each case's scores and volumes in mL."),
    compare: Path | None = Option(None, metavar="OTHER", help="Other predictions of the same cases."),
    images: Path | None = Option(None, metavar="FOLDER", help="For the report.  [default: beside the truth]"),
    private: bool = Option(False, "--private", help="Leave case names and images out of the report."),
    paper: Path | None = Option(None, metavar="FOLDER", help="Write a paper's tables, plot and methods there."),
    tolerance: str = Option(
        "", metavar="MM", help="Of surface Dice: 2, or by class as in liver=5,cord=1.  [default: a voxel in plane]"
    ),
    lesions: str | None = Option(
        None, metavar="RULES", help="Score all classes as lesions, as BraTS does glioma, meningioma or metastases."
    ),
    vessels: bool = Option(False, "--vessels", help="Give all classes a clDice."),
    spacing: str = Option("", metavar="Z,Y,X", help="The voxel size in mm, for files that state none."),
    threshold: float | None = Option(None, metavar="VALUE", help="All values above it are one class."),
    background: bool = Option(False, "--background", help="Score the value 0 as a class too."),
    trust_grid: bool = Option(False, "--trust-grid", help="Pair voxels by index where the headers disagree."),
    assignments: list[str] | None = Option(
        None,
        "--set",
        metavar="KEY=VALUE",
        help="ignore=VALUE, or none; structures=NAMES; or target=COLUMN, of the true classes.",
    ),
) -> None:
    """Score masks, objects, counts, boxes or classes, for each case and in all."""
    from segwright.api import evaluate as evaluation
    from segwright.evaluation.evaluator import find_evaluator
    from segwright.evaluation.output import format_scores

    options.require_json_file(json_file)
    try:
        sizes = [float(size) for size in spacing.strip("[]() ").replace(",", " ").split()]
    except ValueError as error:
        raise InputError(f"--spacing {spacing}: is not a list of numbers. Write it as 2.5,0.8,0.8.") from error
    settings = dict(each.partition("=")[::2] for each in assignments or ())
    unknown_keys = settings.keys() - {"target", "ignore", "structures"}
    if unknown_keys:
        raise InputError(f"--set {min(unknown_keys)}: evaluate takes only ignore=VALUE, structures and target=COLUMN.")
    ignore: Any = settings.get("ignore")
    if ignore is not None:
        ignore = int(ignore) if ignore.removeprefix("-").isdecimal() else ignore.lower().replace("null", "none")
    given = {
        "spacing": sizes,
        "target": settings.get("target"),
        "ignore": ignore,
        "tolerance": _parse_tolerance(tolerance),
    }
    given |= options.read_assignments([each for each in assignments or () if each.startswith("structures=")])
    scores = options.call_with_options(evaluation.evaluate, context, **given)
    options.write_json_file(json_file, scores)
    print(find_evaluator(scores.get("task")).format_cases(scores), format_scores(scores), sep="\n\n")
    if report:
        print(f"\nReport: {report}")
    if paper:
        print(f"\nTables, plot and methods: {paper}")


def _parse_tolerance(text: str) -> float | dict[str, float] | None:
    """Return one distance, or one by class. Among those, a bare number is for all other classes."""
    try:
        entries = [entry.rpartition("=") for entry in text.split(",") if entry.strip()]
        by_class = {name.strip(): float(mm) for name, _, mm in entries}
        if len(by_class) < len(entries):
            raise ValueError(text)
    except ValueError as error:
        raise InputError(
            f"--tolerance {text}: is not a distance in mm. Write it as 1.5, or as liver=5,cord=1."
        ) from error
    return by_class if any(by_class) else by_class.get("")
