"""Collect the planner's choices, each with its reason. A setting that the user gave always wins."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from segwright.config import Config
from segwright.errors import InputError

C = TypeVar("C", bound=Config)
SET_BY_USER = "Set by you."
FROM_FILE = "From the config file."


class Choices:
    """A plan that is being made. `given`, `values` and `reasons` are indexed by dotted key, such as `optimizer.lr`."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.values = dict(given)
        self.reasons = dict.fromkeys(given, SET_BY_USER)

    def choose(self, key: str, value: Any, reason: str = "") -> Any:
        """Record a choice unless the user set that key. Return the value in effect, which later choices use."""
        if key not in self.given:
            self.values[key] = value
            self.reasons[key] = reason
        return self.values[key]

    def choose_section(self, name: str, reason: str, /, **values: Any) -> None:
        """Record several choices of one section, with one reason for them all."""
        self.reasons[name] = reason
        for key, value in values.items():
            self.choose(f"{name}.{key}", value)

    def section(self, name: str, config: type[C]) -> C:
        """Return the values that a section has so far, as an instance of `config`."""
        return build_config(config, nest_settings(self.values).get(name, {}))


def nest_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested dictionaries."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        parent = tree
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return tree


def flatten_settings(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Turn settings, and sections of them, into dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= {f"{name}.{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def flatten_section(name: str, section: Config) -> dict[str, Any]:
    """Return a section's settings as plain values by dotted key."""
    return flatten_settings({name: section.model_dump(mode="json")})


def build_config(config: type[C], tree: Mapping[str, Any]) -> C:
    """Validate nested settings as a whole, and raise an `InputError` if they contradict each other."""
    try:
        return config.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"][:1])
        cause = first["msg"].removeprefix("Value error, ").removesuffix(".")
        raise InputError(
            f"The settings do not fit together: {where}{cause}. Change them, or leave some out."
        ) from error
