"""`segwright check`."""

from pathlib import Path

from typer import Option

from segwright.cli import options
from segwright.errors import InputError


def check(
    data: list[Path] = options.DATA,
    task: str | None = options.TASK,
    channels: str | None = options.CHANNELS,
    config: list[Path] | None = options.CONFIG,
    assignments: list[str] | None = options.ASSIGNMENTS,
    json_file: Path | None = Option(None, "--json", metavar="FILE", help="Also write the summary there."),
) -> None:
    """Read every case, summarise the data, and list all faults and likely mistakes."""
    from segwright.api import check as checking
    from segwright.reports.check_summary import format_check

    options.require_json_file(json_file)
    checked = checking.check(data, task=task, config=config, settings=options.read_assignments(assignments, channels))
    options.write_json_file(json_file, checked)
    text = format_check(checked)
    if text:
        print(text, end="\n\n", flush=True)
    faults = checked["faults"]
    if faults:
        raise InputError("\n- ".join([f"{len(faults)} fault(s) to fix before training:", *faults]))
    print("No fault: this data can be trained on.")
