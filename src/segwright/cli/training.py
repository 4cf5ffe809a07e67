"""The verbs that plan and train: `train`, `plan`, `pretrain` and `demo`."""

from pathlib import Path
from typing import Any

from typer import Argument, Context, Option

from segwright.cli import options


def train(
    context: Context,
    data: list[Path] = options.DATA,
    run: Path = Option(..., "-o", "--output", metavar="RUN", help="The run's folder."),
    duration: str | None = options.TIME,
    steps: int | None = options.STEPS,
    fold: str = options.FOLD,
    task: str | None = options.TASK,
    seed: int = options.SEED,
    methods: list[str] | None = options.METHODS,
    config: list[Path] | None = options.CONFIG,
    assignments: list[str] | None = options.ASSIGNMENTS,
    init: Path | None = options.INIT,
    device: str = options.DEVICE,
) -> None:
    """Plan, train and validate a model. The same command resumes it."""
    from segwright.api.train import run_job
    from segwright.evaluation.output import format_heading, format_scores

    scores = run_job(_make_job(context, data=data, settings=options.read_assignments(assignments)), run, quiet=False)
    if scores:  # only the first rank has them
        print(format_heading(scores), format_scores(scores), sep="\n")
        print(f"Model: {run}\nReport: {run / 'report.html'}")


def plan(
    context: Context,
    data: list[Path] = options.DATA,
    file: Path = Option(Path("plan.yaml"), "-o", "--output", metavar="FILE", help="Where to write it."),
    duration: str | None = options.TIME,
    steps: int | None = options.STEPS,
    fold: str = options.FOLD,
    task: str | None = options.TASK,
    seed: int = options.SEED,
    methods: list[str] | None = options.METHODS,
    config: list[Path] | None = options.CONFIG,
    assignments: list[str] | None = options.ASSIGNMENTS,
    init: Path | None = options.INIT,
    device: str = options.DEVICE,
) -> None:
    """Write the plan with its reasons, to edit and give to --config."""
    from segwright.runs.preparation import plan_to_file

    plan_to_file(_make_job(context, data=data, settings=options.read_assignments(assignments)), file)
    print(f"Plan: {file}")


def pretrain(
    context: Context,
    config: Path = Argument(help="YAML with `stages: [{name, data, field}]`, and any settings."),
    run: Path = Option(..., "-o", "--output", metavar="RUN", help="The run's folder, for train --init."),
    duration: str | None = options.TIME,
    steps: int | None = Option(None, metavar="N", help="A number of steps for each stage instead."),
    seed: int = options.SEED,
    methods: list[str] | None = options.METHODS,
    assignments: list[str] | None = options.ASSIGNMENTS,
    device: str = options.DEVICE,
) -> None:
    """Train one encoder on unlabelled text, pictures and volumes in turn. The same command resumes it."""
    from segwright.pretraining.report import loss_rows
    from segwright.pretraining.run import run_pretraining
    from segwright.reports.tables import format_table

    job = _make_job(context, data=config, config=None)  # its config lists its data, and has settings of its own kind
    results = run_pretraining(job, run, options.read_assignments(assignments), quiet=False)
    if results:  # only the first rank has them
        print("Loss on held-out samples:", format_table(loss_rows(results["after"]), 1), sep="\n")
        print(f"Encoder: {run}\nReport: {run / 'report.html'}")


def demo(
    context: Context,
    run: Path = Option(Path("segwright-demo"), "-o", "--output", metavar="RUN", help="The run's folder."),
    duration: str = Option("45s", "--time", metavar="TIME", help="For the data and the training."),
    device: str = options.DEVICE,
) -> None:
    """Train on slabs of a brain MRI, and predict one that it did not see."""
    from segwright.api.demo import run_demo
    from segwright.evaluation.output import format_scores

    scores = run_demo(_make_job(context, data=run / "demo-data"), run)
    print("Scores on the slab that it did not see:", format_scores(scores), sep="\n")
    print(f"Model: {run}\nPicture: {run / 'demo.png'}\nReport: {run / 'report.html'}")


def _make_job(context: Context, **arguments: Any) -> Any:
    """Return the `Job` that a verb's options describe. Its budget counts from the start of the process."""
    from segwright.runs.job import Job

    return options.call_with_options(Job.create, context, began=context.obj, **arguments)
