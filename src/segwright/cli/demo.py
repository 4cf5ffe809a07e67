"""`segwright demo`."""

from pathlib import Path

from typer import Context, Option

from segwright.cli import options


def demo(
    context: Context,
    run: Path = Option(Path("segwright-demo"), "-o", "--output", metavar="RUN", help="The run's folder."),
    duration: str = Option("45s", "--time", metavar="TIME", help="For the data and the training."),
    device: str = options.DEVICE,
) -> None:
    """Train on slabs of a brain MRI, and predict one that it did not see."""
    from segwright.api.demo import run_demo
    from segwright.evaluation.output import format_scores

    scores = run_demo(options.make_job(context, data=run / "demo-data"), run)
    print("Scores on the slab that it did not see:", format_scores(scores), sep="\n")
    print(f"Model: {run}\nPicture: {run / 'demo.png'}\nReport: {run / 'report.html'}")
