"""Turn settings into methods, and a network with its loss into the loop's phases, as those methods change them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from pydantic import Field

from segwright.choices import nest_settings
from segwright.config import Config
from segwright.engine.hardware import Precision
from segwright.engine.optimizers import Optimizer, OptimizerConfig
from segwright.engine.protocols import Phase
from segwright.engine.schedules import Schedule
from segwright.engine.validation import ValidationConfig
from segwright.errors import InputError
from segwright.methods.base import Method, Setup, built_in_methods, require_compatible
from segwright.methods.monitoring import DEFAULT_MONITOR, MonitorConfig
from segwright.planning.observers import TensorBoardConfig
from segwright.planning.plan import Plan
from segwright.planning.settings import Settings, list_enabled
from segwright.plugins import list_plugins, load_plugin
from segwright.randomness import torch_seed
from segwright.sampling.batch import Stream

_GENERAL_METHODS = ("plateau", "early_stopping", "swa", "ema", "gradient_monitor")


class Hyperparameters(Config):
    """The training loop's settings, for texts and pre-training. A `Plan` for images has the same fields."""

    batch: int = Field(default=32, ge=1, le=4096)
    accumulate: int = Field(default=1, ge=1, le=4096)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    schedule: Schedule = Field(default_factory=Schedule)
    precision: Precision = "fp32"
    tensorboard: TensorBoardConfig = Field(default_factory=TensorBoardConfig)


@contextmanager
def seed_weights(seed: int, *position: int) -> Iterator[None]:
    """Seed the weights that are initialised in this block, and restore the caller's random state afterwards."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(torch_seed(seed, "weights", *position))
        yield


def apply_methods(setup: Setup, methods: Mapping[str, Method], *, has_classes: bool) -> Setup:
    """Apply the methods to the setup. Without classes, they monitor the loss instead of pseudo-Dice."""
    for method in methods.values():
        if isinstance(method, MonitorConfig) and method.monitor == DEFAULT_MONITOR and not has_classes:
            method = method.model_copy(update={"monitor": "loss", "mode": "min"})
        setup = replace(method.applied(setup), is_fixed=setup.is_fixed and method.keeps_step_fixed)
    return setup


def make_phase(setup: Setup, stream: Stream, plan: Plan | Hyperparameters) -> Phase:
    """Return the update that minimises the setup's loss on the stream's batches."""
    return Phase(
        stream=setup.wrap_stream(stream),
        objective=lambda _, batch: setup.terms(batch),
        optimizer=Optimizer(plan.optimizer),
        schedule=plan.schedule,
        accumulate=plan.accumulate,
        is_fixed=setup.is_fixed,
    )


def list_general_methods() -> list[str]:
    """Return the names of the methods that any kind of run supports, including plug-in methods."""
    return [*_GENERAL_METHODS, *list_plugins("methods")]


def build_methods(settings: Settings, purpose: str) -> dict[str, Method]:
    """Return the enabled methods. Refuse any that need labelled images, naming `purpose` in the message."""
    general = list_general_methods()
    enabled = list_enabled(settings)
    for name in enabled:
        if name not in (*general, "tensorboard"):
            refusal = f"{name} cannot be used for {purpose}, since it needs labelled images. Leave it out."
            raise InputError(f"{refusal} These can be used: {', '.join(general)}, tensorboard.".replace("_", "-"))
    kinds = built_in_methods()  # in the order in which they apply
    kinds = kinds | {name: load_plugin("methods", name) for name in enabled if name in general and name not in kinds}
    methods = {name: kind(**nest_settings(settings)[name]) for name, kind in kinds.items() if name in enabled}
    require_compatible(methods)
    return methods


def plan_validation(settings: Settings, methods: dict[str, Method]) -> ValidationConfig:
    """Return the validation settings. By default, validation is as frequent as the methods need."""
    times = max([ValidationConfig().times, *(method.validations for method in methods.values())])
    return ValidationConfig(**{"times": times, "batches": 4} | nest_settings(settings).get("validation", {}))
