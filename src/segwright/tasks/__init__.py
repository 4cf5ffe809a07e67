"""The verbs, and the tasks that tie targets, losses, decoding and metrics together."""

from segwright.errors import InputError

TASKS = ("semantic", "instances", "count", "detect", "classify")


def task_named(task: str | None) -> str | None:
    """None leaves it to the labels."""
    if task is None:
        return None
    if (name := {"instance": "instances"}.get(given := task.strip().lower(), given)) not in TASKS:
        raise InputError(f"The task '{task}' is not available. Give one of {', '.join(TASKS)}.")
    return name
