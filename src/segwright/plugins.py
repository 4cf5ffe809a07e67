"""Find tasks, encoders, networks, losses, metrics and methods by name. A file can name one, but never give its code."""

import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal

from segwright.errors import InputError, format_list

Group = Literal["tasks", "encoders", "networks", "losses", "metrics", "methods"]


@cache
def list_plugins(group: Group) -> dict[str, EntryPoint]:
    """Return the entry points of `segwright.GROUP`, by their names in lower case and with `_` between words.

    Each folder in `segwright/tasks` and the encoder `resnet18` are entry points too, which no package can replace.
    """
    points = list(entry_points(group=f"segwright.{group}"))
    if group == "tasks":
        folders = [each.name for each in pkgutil.iter_modules([f"{Path(__file__).parent}/tasks"]) if each.ispkg]
        points += [EntryPoint(name, f"segwright.tasks.{name}:task", "segwright.tasks") for name in folders]
    if group == "encoders":
        points.append(EntryPoint("resnet18", "segwright.networks.resnet:ResNet18", "segwright.encoders"))
    return {_normalised(point.name): point for point in points}


def load_plugin(group: Group, name: str) -> Any:
    """Import and return the object that is offered under that name."""
    points = list_plugins(group)
    if _normalised(name) not in points:
        known = f"Installed: {format_list(points, 12)}." if points else "None is installed."
        raise InputError(f"No package offers '{name}' under the entry point segwright.{group}. {known}")
    try:
        plugin = points[_normalised(name)].load()
        if group == "tasks":
            plugin.check_parts()
    except Exception as error:  # importing another package can raise anything
        raise InputError(f"'{name}' in segwright.{group} cannot be used: {error}. Fix its package.") from error
    return plugin


def iterate_tasks() -> Iterator[tuple[str, Any]]:
    """Yield each usable task with its name. Other packages' come last, and are imported only when reached."""
    points = list_plugins("tasks")
    for name in sorted(points, key=lambda name: not points[name].module.startswith("segwright.")):
        with suppress(InputError):  # a broken task is reported only when it is used
            yield name, load_plugin("tasks", name)


def _normalised(name: str) -> str:
    return name.lower().replace("-", "_")
