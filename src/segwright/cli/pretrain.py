"""`segwright pretrain`."""

from pathlib import Path

from typer import Argument, Context, Option

from segwright.cli import options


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

    # The pre-training config lists the data, and is not a training config.
    job = options.make_job(context, data=config, config=None)
    results = run_pretraining(job, run, options.read_assignments(assignments), quiet=False)
    if results:  # only the first rank has them
        print("Loss on held-out samples:", format_table(loss_rows(results["after"]), 1), sep="\n")
        print(f"Encoder: {run}\nReport: {run / 'report.html'}")
