"""`segwright plan`: write the plan that `train` would follow."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from segwright.cli import options


def plan(
    context: Context,
    data: options.Data,
    file: Annotated[Path, Option("-o", "--output", metavar="FILE", help="Where to write it.")] = Path("plan.yaml"),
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
    """Write the plan with its reasons, to edit and give to --config."""
    from segwright.runs.preparation import plan_to_file

    plan_to_file(options.make_job(context, data, options.read_assignments(assignments)), file)
    print(f"Plan: {file}")
