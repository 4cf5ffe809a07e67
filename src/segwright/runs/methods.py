"""Turn settings into methods, for the runs that have no plan of images: texts and pre-training."""

from typing import Any

from segwright.engine.validation import ValidationConfig
from segwright.errors import InputError
from segwright.methods.base import Method, find_conflict
from segwright.methods.registry import built_in_methods
from segwright.planning.settings import Settings
from segwright.plugins import list_plugins, load_plugin

_GENERAL_METHODS = ("plateau", "early_stopping", "swa", "ema", "gradient_monitor")


def list_general_methods() -> list[str]:
    """Return the names of the methods that any run can take, other packages' included."""
    return [*_GENERAL_METHODS, *list_plugins("methods")]


def build_methods(settings: Settings, purpose: str) -> dict[str, Method]:
    """Return the methods that the settings turn on. One that needs labelled images is refused for that `purpose`."""
    general = list_general_methods()
    enabled = [key.removesuffix(".enabled") for key, value in settings.items() if key.endswith(".enabled") and value]
    for name in enabled:
        if name not in (*general, "tensorboard"):
            raise InputError(
                f"{name} cannot be used for {purpose}, since it needs labelled images. "
                f"Leave it out. These can be used: {', '.join(general)}, tensorboard.".replace("_", "-")
            )
    kinds = built_in_methods()  # in the order in which they apply
    kinds = kinds | {name: load_plugin("methods", name) for name in enabled if name in general and name not in kinds}
    methods = {name: kind(**read_section(settings, name)) for name, kind in kinds.items() if name in enabled}
    conflict = find_conflict(methods)
    if conflict:
        raise InputError(f"{conflict}.")
    return methods


def plan_validation(settings: Settings, methods: dict[str, Method]) -> ValidationConfig:
    """Return the settings of validation. Unless they say otherwise, it is as frequent as the methods need."""
    times = max([ValidationConfig().times, *(method.validations for method in methods.values())])
    return ValidationConfig(**{"times": times, "batches": 4} | read_section(settings, "validation"))


def read_section(settings: Settings, name: str) -> dict[str, Any]:
    """Return the settings `NAME.*`, without that prefix."""
    return {key.removeprefix(f"{name}."): value for key, value in settings.items() if key.startswith(f"{name}.")}
