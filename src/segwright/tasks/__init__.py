"""The verbs, and the tasks that tie targets, losses, decoding and metrics together."""

from segwright.errors import InputError


def require_task(task: str | None) -> None:
    if task is not None and task.lower() != "semantic":
        raise InputError(f"The task '{task}' is not available. The one task is semantic.")
