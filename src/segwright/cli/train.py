"""`segwright train`: plan, train and validate a model."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from segwright.cli import options


def train(
    context: Context,
    data: options.Data,
    run: Annotated[Path, Option("-o", "--output", metavar="RUN", help="The run's folder.")],
    duration: options.Time = None,
    steps: options.Steps = None,
    fold: options.Fold = "0",
    task: options.Task = None,
    seed: options.Seed = 0,
    methods: options.Methods = None,
    config: options.ConfigFile = None,
    assignments: options.Assignments = None,
    init: options.Init = None,
    device: options.Device = "auto",
) -> None:
    """Plan, train and validate a model. The same command resumes it."""
    from segwright.api.train import run_job
    from segwright.evaluation.output import format_heading, format_scores

    scores = run_job(options.make_job(context, data, options.read_assignments(assignments)), run, quiet=False)
    if scores:  # only the first rank has them
        print(format_heading(scores), format_scores(scores), sep="\n")
        print(f"Model: {run}\nReport: {run / 'report.html'}")
