"""`segwright demo`: train on a brain MRI, for a first look."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from segwright.cli.options import Device, make_job


def demo(
    context: Context,
    run: Annotated[Path, Option("-o", "--output", metavar="RUN", help="The run's folder.")] = Path("segwright-demo"),
    duration: Annotated[str, Option("--time", metavar="TIME", help="For the data and the training.")] = "45s",
    device: Device = "auto",
) -> None:
    """Train on slabs of a brain MRI, and predict one that it did not see."""
    from segwright.api.demo import run_demo
    from segwright.evaluation.output import format_scores

    scores = run_demo(make_job(context, run / "demo-data"), run)
    print("Scores on the slab that it did not see:", format_scores(scores), sep="\n")
    print(f"Model: {run}\nPicture: {run / 'demo.png'}\nReport: {run / 'report.html'}")
