"""The verbs that inspect data and predictions, and can write what they find as JSON: `check` and `evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from segwright.cli.options import Assignments, ConfigFile, Data, Task, call_with_options, read_assignments
from segwright.errors import InputError


def check(
    data: Data,
    task: Task = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    json_file: Annotated[Path | None, Option("--json", metavar="FILE", help="Also write the summary there.")] = None,
) -> None:
    """Read every case, summarise the data, and list all faults and likely mistakes."""
    from segwright.api import check as checking
    from segwright.reports.check_summary import format_check

    _require_json_file(json_file)
    checked = checking.check(data, task=task, config=config, settings=read_assignments(assignments))
    _write_json_file(json_file, checked)
    text = format_check(checked)
    if text:
        print(text, end="\n\n", flush=True)
    faults = checked["faults"]
    if faults:
        raise InputError("\n- ".join([f"{len(faults)} fault(s) to fix before training:", *faults]))
    print("No fault: this data can be trained on.")


def evaluate(
    context: Context,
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

    _require_json_file(json_file)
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
    target = settings.get("target")
    scores = call_with_options(evaluation.evaluate, context, spacing=sizes, target=target, ignore=ignore)
    _write_json_file(json_file, scores)
    print(format_cases(scores), format_scores(scores), sep="\n\n")
    if report:
        print(f"\nReport: {report}")


def _require_json_file(file: Path | None) -> None:
    """Refuse a file that must not be written, before the work begins."""
    from segwright.predictions.placement import require_safe_file

    if file and file.suffix.lower() == ".csv":
        raise InputError(f"--json {file}: is named like a part of the data. Give a name such as scores.json.")
    if file:
        require_safe_file(file)


def _write_json_file(file: Path | None, data: object) -> None:
    from segwright.storage.origins import Origin, write_recorded_text

    if file:
        write_recorded_text(file, json.dumps(data, indent=1) + "\n", Origin())
