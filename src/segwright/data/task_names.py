"""What labels can be for."""

from typing import Literal, get_args

from segwright.data.task_guess import check_task_name

TaskName = Literal["semantic", "instances", "count", "detect", "classify"]
TASKS = get_args(TaskName)
TABLE_TASKS = ("count", "detect", "classify")
"""Those whose labels are marks, and whose results are a table."""
task_named = check_task_name
