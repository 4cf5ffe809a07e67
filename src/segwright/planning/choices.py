"""A plan in the making: each choice with its reason, and the user's settings over all of them."""

from typing import Any

from pydantic import ValidationError

from segwright.errors import InputError
from segwright.planning.plan import PER_AXIS, Plan
from segwright.planning.settings import Settings, nest_settings


class Choices:
    def __init__(self, settings: Settings, dims: int) -> None:
        self.given = per_axis(settings, dims)
        self.values = dict(self.given)
        self.reasons: dict[str, str] = dict.fromkeys(self.given, "Set by you.")

    def choose(self, key: str, value: Any, reason: str = "") -> Any:
        """Returns what holds: the user's value if there is one, so that later choices follow from it."""
        if key not in self.given:
            self.values[key], self.reasons[key] = value, reason
        return self.values[key]

    def section(self, name: str, reason: str, /, **values: Any) -> None:
        self.reasons[name] = reason
        for key, value in values.items():
            self.choose(f"{name}.{key}", value)

    def plan(self) -> Plan:
        try:
            return Plan.model_validate(nest_settings(self.values))
        except ValidationError as error:
            raise contradiction(error) from error


def contradiction(error: ValidationError) -> InputError:
    first = error.errors()[0]
    where = "".join(f"{part}: " for part in first["loc"][:1])
    return InputError(
        f"The settings do not fit together: {where}{first['msg'].removeprefix('Value error, ')}. "
        "Change them, or leave some out."
    )


def per_axis(settings: Settings, dims: int) -> Settings:
    """One number stands for all axes."""
    settings = dict(settings)
    for key in PER_AXIS:
        if (value := settings.get(key)) is not None:
            value = value[1:] if dims == 2 and len(value) == 3 and value[0] == 1 and "spacing" not in key else value
            if len(value) not in (1, dims):
                axes = "z, y, x" if dims == 3 else "y, x"
                raise InputError(f"{key} has {len(value)} numbers, but the images are {dims}D. Give [{axes}].")
            settings[key] = list(value) * (dims // len(value))
    return settings
