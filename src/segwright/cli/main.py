"""The `segwright` command. Each verb imports what it needs, so that `--help` does not wait for torch."""

import io
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from segwright.cli.options import (
    Assignments,
    Chosen,
    ConfigFile,
    Data,
    Device,
    Fold,
    Folds,
    Init,
    Methods,
    Seed,
    Steps,
    Task,
    Time,
)
from segwright.errors import InputError, TrainingError
from segwright.logs import show_log
from segwright.version import __version__

if TYPE_CHECKING:
    from segwright.runs.job import Job

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"segwright {__version__}")
        raise typer.Exit


@app.callback()
def segwright(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Segment biomedical images, in the time that you can wait."""


@app.command(short_help="Summarise the data, and list its faults.")
def check(
    data: Data,
    task: Task = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    json_file: Annotated[Path | None, Option("--json", metavar="FILE", help="Also write the findings there.")] = None,
) -> None:
    """Read every case, summarise the data, and list all faults and likely mistakes."""
    from segwright.api import check as checking
    from segwright.planning.settings import parse_assignments
    from segwright.reports.checked import described

    _require_json_file(json_file)
    checked = checking.check(data, task=task, config=config, settings=parse_assignments(assignments or ()))
    _write_json(json_file, checked)
    if text := described(checked):
        print(text, end="\n\n", flush=True)
    if faults := checked["faults"]:
        raise InputError("\n- ".join([f"{len(faults)} fault(s) to mend before training:", *faults]))
    print("No fault: this data can be trained on.")


@app.command()
def train(
    context: typer.Context,
    data: Data,
    run: Annotated[Path, Option("-o", "--output", metavar="RUN", help="The run's folder.")],
    duration: Time = None,
    steps: Steps = None,
    fold: Fold = "0",
    task: Task = None,
    seed: Seed = 0,
    methods: Methods = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    init: Init = None,
    device: Device = "auto",
) -> None:
    """Plan, train and validate a model. The same command resumes it."""
    from segwright.api.train import run_job
    from segwright.reports.tables import class_table, validation_heading
    from segwright.runs.run_folder import RunFolder

    job = _job(context, data, duration, steps, fold, task, seed, methods, config, assignments, init, device)
    if not (scores := run_job(job, run, quiet=False).scores):  # another rank prints them
        return
    print(validation_heading(scores), class_table(scores), sep="\n")
    print(f"Model: {run}\nReport: {RunFolder(run).report}")


@app.command()
def plan(
    context: typer.Context,
    data: Data,
    file: Annotated[Path, Option("-o", "--output", metavar="FILE", help="Where to write it.")] = Path("plan.yaml"),
    duration: Time = None,
    steps: Steps = None,
    fold: Fold = "0",
    task: Task = None,
    seed: Seed = 0,
    methods: Methods = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    init: Init = None,
    device: Device = "auto",
) -> None:
    """Write the plan with its reasons, to edit and give to --config."""
    from segwright.runs.preparation import plan_to_file

    plan_to_file(
        _job(context, data, duration, steps, fold, task, seed, methods, config, assignments, init, device), file
    )
    print(f"Plan: {file}")


@app.command(short_help="Train an encoder on unlabelled data.")
def pretrain(
    context: typer.Context,
    config: Annotated[Path, Argument(help="YAML with `stages: [{name, data, field}]`, and any settings.")],
    run: Annotated[Path, Option("-o", "--output", metavar="RUN", help="The run's folder, for train --init.")],
    duration: Time = None,
    steps: Annotated[int | None, Option(metavar="N", help="A number of steps for each stage instead.")] = None,
    seed: Seed = 0,
    assignments: Assignments = None,
    device: Device = "auto",
) -> None:
    """Train one encoder on unlabelled text, pictures and volumes in turn. The same command resumes it."""
    from segwright.api.pretrain import Command
    from segwright.engine.budget import Budget
    from segwright.planning.settings import parse_assignments
    from segwright.pretraining.report import loss_rows
    from segwright.reports.tables import aligned

    settings = parse_assignments(assignments or ())
    if results := Command.of(config, run, Budget.of(duration, steps), seed, settings, device, context.obj).run(
        quiet=False
    ):
        print("Loss on held-out samples:", aligned(loss_rows(results["after"]), 1), sep="\n")
        print(f"Encoder: {run}\nReport: {run / 'report.html'}")


@app.command(short_help="Write masks, or a table of results, for images.")
def predict(
    model: Annotated[Path, Argument(help="A run's folder, a .safetensors or .onnx file, or an nnU-Net model folder.")],
    inputs: Annotated[list[Path], Argument(help="Images, folders of them, a CSV of cases, or a list in a .txt file.")],
    out: Annotated[Path, Option("-o", "--output", metavar="OUT", help="The folder for the masks.")],
    tta: Annotated[
        str | None,
        Option(
            metavar="SET", help="none, mirror, 4, 8, 16, or auto, which mirrors where that is quick.  [default: auto]"
        ),
    ] = None,
    combine: Annotated[
        str | None, Option(metavar="mean|min|max", help="How the transforms' probabilities meet.  [default: mean]")
    ] = None,
    repeats: Annotated[int, Option(metavar="R", help="Above 1, Monte-Carlo dropout.")] = 1,
    probabilities: Annotated[bool, Option("--probabilities", help="Also save them, a channel a class.")] = False,
    uncertainty: Annotated[
        bool, Option("--uncertainty", help="Also save variance, entropy and mutual information.")
    ] = False,
    confidence: Annotated[
        bool, Option("--confidence", help="Rank the masks to review, in OUT/confidence.csv.")
    ] = False,
    ensemble: Annotated[
        list[Path] | None, Option(metavar="MODEL", help="Another model to average. May be repeated.")
    ] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="The most resident memory to use: 800MB, 2GB.")] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Threads that share the blocks, or the cases.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers take the blocks.")
    ] = None,
    start: Annotated[int | None, Option(metavar="I", help="The first case to take, from 0.")] = None,
    step: Annotated[
        int | None, Option(metavar="N", help="Take every Nth case from there, to share them among jobs.")
    ] = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    checkpoint: Chosen = None,
    folds: Folds = "",
    overlays: Annotated[bool, Option("--overlays", help="Also save a picture of each case, in OUT/overlays.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace results of another model or input. Never a file of yours.")
    ] = False,
    postprocessing: Annotated[bool, Option(help="Apply the filters chosen for the model.")] = True,
    device: Device = "auto",
) -> None:
    """Write a mask for each image, on its own grid, or a table of counts, boxes or classes."""
    from segwright.api import predict as prediction
    from segwright.planning.settings import parse_assignments

    chosen = folds.replace(",", " ").split()
    if chosen and (stray := [path.name for path in inputs if path.name.isdecimal() and not path.exists()]):
        raise InputError(f"Join the folds with commas: --folds {','.join(chosen + stray)}")
    written = prediction.predict(
        [model, *(ensemble or ())],
        inputs,
        out,
        tta=tta,
        combine=combine,
        repeats=repeats,
        probabilities=probabilities,
        uncertainty=uncertainty,
        confidence=confidence,
        overlays=overlays,
        overwrite=overwrite,
        memory=memory,
        workers=workers,
        scheduler=scheduler,
        start=start,
        step=step,
        config=config,
        settings=parse_assignments(assignments or ()),
        checkpoint=checkpoint,
        folds=chosen,
        postprocessing=postprocessing,
        device=device,
    )
    print(
        f"Table: {written[0]}" if [path.suffix for path in written] == [".csv"] else f"{len(written)} mask(s) in {out}"
    )


@app.command(short_help="Score predictions against the truth.")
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
    from segwright.reports.tables import case_table, class_table, comparison_table

    _require_json_file(json_file)
    try:
        sizes = [float(size) for size in spacing.strip("[]() ").replace(",", " ").split()]
    except ValueError as error:
        raise InputError(f"--spacing {spacing}: is not a list of numbers. Write it as 2.5,0.8,0.8.") from error
    given = dict(each.partition("=")[::2] for each in assignments or ())
    if others := given.keys() - {"target", "ignore"}:
        raise InputError(f"--set {min(others)}: evaluate takes only --set ignore=VALUE and --set target=COLUMN.")
    ignore: Any = given.get("ignore")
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
        target=given.get("target"),
        ignore=ignore,
    )
    _write_json(json_file, scores)
    print(case_table(scores), class_table(scores), sep="\n\n")
    if compare and "headline" not in scores:
        print(f"\n{comparison_table(scores['comparison'])}")
    if report:
        print(f"\nReport: {report}")


@app.command(short_help="Write a model as one file.")
def export(
    model: Annotated[Path, Argument(help="A run's folder, a .safetensors file, or an nnU-Net model folder.")],
    file: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="Ending in .safetensors, .onnx, or .zip for bioimage.io.")
    ],
    checkpoint: Chosen = None,
    folds: Folds = "",
    authors: Annotated[
        list[str] | None, Option("--author", metavar="NAME", help="For a .zip. May be repeated.")
    ] = None,
    license: Annotated[str | None, Option(metavar="SPDX", help="For a .zip, such as CC-BY-4.0.")] = None,
) -> None:
    """Write a model as one file: portable, for ONNX Runtime, or for Fiji, ilastik and QuPath."""
    from segwright.api import export as exporting

    chosen = folds.replace(",", " ").split()
    exporting.export(model, file, checkpoint=checkpoint, folds=chosen, authors=authors or (), license=license)
    print(f"Model: {file}")


@app.command(short_help="Train on a brain MRI, for a first look.")
def demo(
    context: typer.Context,
    run: Annotated[Path, Option("-o", "--output", metavar="RUN", help="The run's folder.")] = Path("segwright-demo"),
    duration: Annotated[str, Option("--time", metavar="TIME", help="For the data and the training.")] = "45s",
    device: Device = "auto",
) -> None:
    """Train on slabs of a brain MRI, and predict one that it did not see."""
    from segwright.api.demo import run_demo
    from segwright.reports.tables import class_table

    result = run_demo(
        _job(context, [run / "demo-data"], duration, None, "0", None, 0, None, None, None, None, device), run
    )
    print("Scores on the slab that it did not see:", class_table(result.scores), sep="\n")
    print(f"Model: {run}\nPicture: {result.picture}\nReport: {run / 'report.html'}")


def _require_json_file(file: Path | None) -> None:
    from segwright.predictions.placement import require_safe_file

    if file is None:
        return
    if file.suffix.lower() == ".csv":
        raise InputError(f"--json {file}: is named like a part of the data. Give a name such as scores.json.")
    require_safe_file(file)


def _write_json(file: Path | None, data: object) -> None:
    from segwright.storage.origins import Origin, write_recorded_text

    if file:
        write_recorded_text(file, json.dumps(data, indent=1) + "\n", Origin())


def _job(
    context: typer.Context,
    data: list[Path],
    duration: str | None,
    steps: int | None,
    fold: str,
    task: str | None,
    seed: int,
    methods: list[str] | None,
    config: list[Path] | None,
    assignments: list[str] | None,
    init: Path | None,
    device: str,
) -> "Job":
    from segwright.planning.settings import parse_assignments
    from segwright.runs.job import Job

    return Job.of(
        data,
        duration=duration,
        steps=steps,
        fold=fold,
        task=task,
        seed=seed,
        config=config,
        methods=methods or (),
        settings=parse_assignments(assignments or ()),
        init=init,
        device=device,
        began=context.obj,
    )


def main(arguments: Sequence[str] | None = None) -> None:
    # A budget covers the interpreter's start too. Until now it has done nothing but compute.
    began = time.monotonic() - (time.process_time() if arguments is None else 0)
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's encoding may lack a letter of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with show_log():
            app(arguments, prog_name="segwright", obj=began)
    except (InputError, TrainingError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
