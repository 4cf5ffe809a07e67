"""`segwright train`."""

from pathlib import Path

from typer import Context, Option

from segwright.cli import options


def train(
    context: Context,
    data: list[Path] = options.DATA,
    run: Path = Option(..., "-o", "--output", metavar="RUN", help="The run's folder."),
    duration: str | None = options.TIME,
    steps: int | None = options.STEPS,
    fold: str = options.FOLD,
    task: str | None = options.TASK,
    channels: str | None = options.CHANNELS,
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

    job = options.make_job(context, data=data, settings=options.read_assignments(assignments, channels))
    scores = run_job(job, run, quiet=False)
    if scores:  # only the first rank has them
        print(format_heading(scores), format_scores(scores), sep="\n")
        print(f"Model: {run}\nReport: {run / 'report.html'}")
