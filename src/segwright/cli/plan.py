"""`segwright plan`."""

from pathlib import Path

from typer import Context, Option

from segwright.cli import options


def plan(
    context: Context,
    data: list[Path] = options.DATA,
    file: Path = Option(Path("plan.yaml"), "-o", "--output", metavar="FILE", help="Where to write it."),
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
    """Write the plan with its reasons, to edit and give to --config."""
    from segwright.runs.preparation import plan_to_file

    plan_to_file(options.make_job(context, data=data, settings=options.read_assignments(assignments, channels)), file)
    print(f"Plan: {file}")
