"""`segwright evaluate`: score predictions against the ground truth."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from segwright.cli.options import Task, require_json_file, write_json_file
from segwright.errors import InputError


def evaluate(
    predictions: Annotated[Path, Argument(help="A predicted mask or table, or the folder that predict wrote.")],
    truth: Annotated[Path, Argument(help="The true label, a folder of them, or a data folder.")],
    task: Task = None,
    json_file: Annotated[Path | None, Option("--json", metavar="FILE", help="Also write all scores there.")] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Write a page with scores and pictures: report.html.")
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write each case's scores and volumes in mL.")] = None,
    compare: Annotated[Path | None, Option(metavar="OTHER", help="Other predictions of the same cases.")] = None,
    images: Annotated[
        Path | None, Option(metavar="FOLDER", help="For the report.  [default: beside the truth]")
    ] = None,
    private: Annotated[bool, Option("--private", help="Leave case names and images out of the report.")] = False,
    tolerance: Annotated[
        float | None, Option(metavar="MM", help="Of surface Dice.  [default: a voxel in plane]")
    ] = None,
    spacing: Annotated[str, Option(metavar="Z,Y,X", help="The voxel size in mm, for files that state none.")] = "",
    threshold: Annotated[float | None, Option(metavar="VALUE", help="All values above it are one class.")] = None,
    background: Annotated[bool, Option("--background", help="Score the value 0 as a class too.")] = False,
    trust_grid: Annotated[
        bool, Option("--trust-grid", help="Pair voxels by index where the headers disagree.")
    ] = False,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="ignore=VALUE, or none; or target=COLUMN, that holds the true classes."
        ),
    ] = None,
) -> None:
    """Score masks, objects, counts, boxes or classes, for each case and in all."""
    from segwright.api import evaluate as evaluation
    from segwright.evaluation.output import format_cases, format_scores

    require_json_file(json_file)
    try:
        sizes = [float(size) for size in spacing.strip("[]() ").replace(",", " ").split()]
    except ValueError as error:
        raise InputError(f"--spacing {spacing}: is not a list of numbers. Write it as 2.5,0.8,0.8.") from error
    settings = dict(each.partition("=")[::2] for each in assignments or ())
    others = settings.keys() - {"target", "ignore"}
    if others:
        raise InputError(f"--set {min(others)}: evaluate takes only --set ignore=VALUE and --set target=COLUMN.")
    ignore: Any = settings.get("ignore")
    if ignore is not None:
        ignore = int(ignore) if ignore.removeprefix("-").isdecimal() else ignore.lower().replace("null", "none")
    scores = evaluation.evaluate(
        predictions,
        truth,
        task=task,
        tolerance=tolerance,
        spacing=sizes,
        threshold=threshold,
        background=background,
        trust_grid=trust_grid,
        compare=compare,
        csv=csv,
        report=report,
        images=images,
        private=private,
        target=settings.get("target"),
        ignore=ignore,
    )
    write_json_file(json_file, scores)
    print(format_cases(scores), format_scores(scores), sep="\n\n")
    if report:
        print(f"\nReport: {report}")
