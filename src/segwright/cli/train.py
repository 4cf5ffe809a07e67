"""`segwright train`: plan, train and validate a model."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from segwright.cli.options import (
    Assignments,
    ConfigFile,
    Data,
    Device,
    Fold,
    Init,
    Methods,
    Seed,
    Steps,
    Task,
    Time,
    make_job,
    read_assignments,
)


def train(
    context: Context,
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
    from segwright.evaluation.output import format_heading, format_scores

    scores = run_job(make_job(context, data, read_assignments(assignments)), run, quiet=False)
    if scores:  # only the first rank has them
        print(format_heading(scores), format_scores(scores), sep="\n")
        print(f"Model: {run}\nReport: {run / 'report.html'}")
