"""Find tasks, encoders, networks, losses, metrics and methods by name. A file can name one, but never give its code."""

import pkgutil
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal

from segwright.errors import InputError, format_list

Group = Literal["tasks", "encoders", "networks", "losses", "metrics", "methods"]


@cache
def list_plugins(group: Group) -> dict[str, EntryPoint]:
    """Return the entry points of `segwright.GROUP`, by their names in lower case and with `_` between words.

    Each folder in `segwright/tasks` is an entry point too, which no other package can replace.
    """
    points = list(entry_points(group=f"segwright.{group}"))
    if group == "tasks":
        points += _built_in_tasks()
    return {_normalised(point.name): point for point in points}


def load_plugin(group: Group, name: str) -> Any:
    """Import and return the object that is offered under that name."""
    points = list_plugins(group)
    if _normalised(name) not in points:
        known = f"Installed: {format_list(points, 12)}." if points else "None is installed."
        raise InputError(f"No package offers '{name}' under the entry point segwright.{group}. {known}")
    return points[_normalised(name)].load()


def _built_in_tasks() -> list[EntryPoint]:
    modules = pkgutil.iter_modules([str(Path(__file__).parent / "tasks")])
    names = [module.name for module in modules if module.ispkg]
    return [EntryPoint(name, f"segwright.tasks.{name}:task", "segwright.tasks") for name in names]


def _normalised(name: str) -> str:
    return name.lower().replace("-", "_")
