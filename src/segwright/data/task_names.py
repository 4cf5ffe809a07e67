"""What labels can be for."""

from typing import Literal, get_args

from segwright.errors import InputError

TaskName = Literal["semantic", "instances", "count", "detect", "classify"]
TASKS = get_args(TaskName)
TABLE_TASKS = ("count", "detect", "classify")
"""Those whose labels are marks, and whose results are a table."""


def task_named(task: str | None) -> str | None:
    """None leaves it to the labels."""
    if task is None:
        return None
    if (name := {"instance": "instances"}.get(given := task.strip().lower(), given)) not in TASKS:
        raise InputError(f"The task '{task}' is not available. Give one of {', '.join(TASKS)}.")
    return name
