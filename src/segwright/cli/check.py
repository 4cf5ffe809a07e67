"""`segwright check`: summarise a data set and list its faults."""

from pathlib import Path
from typing import Annotated

from typer import Option

from segwright.cli.options import (
    Assignments,
    ConfigFile,
    Data,
    Task,
    read_assignments,
    require_json_file,
    write_json_file,
)
from segwright.errors import InputError


def check(
    data: Data,
    task: Task = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    json_file: Annotated[Path | None, Option("--json", metavar="FILE", help="Also write the summary there.")] = None,
) -> None:
    """Read every case, summarise the data, and list all faults and likely mistakes."""
    from segwright.api import check as checking
    from segwright.reports.check_summary import format_check

    require_json_file(json_file)
    checked = checking.check(data, task=task, config=config, settings=read_assignments(assignments))
    write_json_file(json_file, checked)
    text = format_check(checked)
    if text:
        print(text, end="\n\n", flush=True)
    faults = checked["faults"]
    if faults:
        raise InputError("\n- ".join([f"{len(faults)} fault(s) to fix before training:", *faults]))
    print("No fault: this data can be trained on.")
