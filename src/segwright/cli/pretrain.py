"""`segwright pretrain`: train an encoder on unlabelled data."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from segwright.cli.options import Assignments, Device, Methods, Seed, Time, make_job, read_assignments


def pretrain(
    context: Context,
    config: Annotated[Path, Argument(help="YAML with `stages: [{name, data, field}]`, and any settings.")],
    run: Annotated[Path, Option("-o", "--output", metavar="RUN", help="The run's folder, for train --init.")],
    duration: Time = None,
    steps: Annotated[int | None, Option(metavar="N", help="A number of steps for each stage instead.")] = None,
    seed: Seed = 0,
    methods: Methods = None,
    assignments: Assignments = None,
    device: Device = "auto",
) -> None:
    """Train one encoder on unlabelled text, pictures and volumes in turn. The same command resumes it."""
    from segwright.pretraining.report import loss_rows
    from segwright.pretraining.run import run_pretraining
    from segwright.reports.tables import format_table

    results = run_pretraining(make_job(context, config), run, read_assignments(assignments), quiet=False)
    if results:  # only the first rank has them
        print("Loss on held-out samples:", format_table(loss_rows(results["after"]), 1), sep="\n")
        print(f"Encoder: {run}\nReport: {run / 'report.html'}")
