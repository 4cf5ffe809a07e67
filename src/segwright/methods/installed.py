"""Networks, losses, metrics and methods that other packages offer. A file can name one, but never give its code."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from segwright.errors import InputError, some

Group = Literal["networks", "losses", "metrics", "methods"]


@cache
def offered(group: Group) -> dict[str, EntryPoint]:
    """By name, in lower case and with `_` between words."""
    return {point.name.lower().replace("-", "_"): point for point in entry_points(group=f"segwright.{group}")}


def installed(group: Group, name: str) -> Any:
    if (point := offered(group).get(name.lower().replace("-", "_"))) is None:
        known = f"Installed: {some(offered(group), 12)}." if offered(group) else "None is installed."
        raise InputError(f"No package offers '{name}' under the entry point segwright.{group}. {known}")
    return point.load()
