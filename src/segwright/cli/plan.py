"""`segwright plan`: write the plan that `train` would follow."""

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


def plan(
    context: Context,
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

    plan_to_file(make_job(context, data, read_assignments(assignments)), file)
    print(f"Plan: {file}")
