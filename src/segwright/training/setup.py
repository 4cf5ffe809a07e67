"""Turn a network and a loss into the loop's phases, with the changes that methods make."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

import torch

from segwright.engine.hardware import Precision
from segwright.engine.optimizers import Optimizer, OptimizerConfig
from segwright.engine.protocols import Phase
from segwright.engine.schedules import Schedule
from segwright.methods.base import Method, Setup
from segwright.methods.monitoring import MonitorConfig
from segwright.planning.observers import TensorBoardConfig
from segwright.randomness import torch_seed
from segwright.sampling.batch import Stream


class Hyperparameters(Protocol):
    """The settings that the plan of every kind of run has."""

    batch: int
    accumulate: int
    optimizer: OptimizerConfig
    schedule: Schedule
    precision: Precision
    tensorboard: TensorBoardConfig


@contextmanager
def seed_weights(seed: int, *position: int) -> Iterator[None]:
    """Seed the weights that are drawn in this block, and leave the caller's random state as it was."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(torch_seed(seed, "weights", *position))
        yield


def apply_methods(setup: Setup, methods: Mapping[str, Method], *, has_classes: bool) -> Setup:
    """Return the setup as the methods change it. Without classes, they follow the loss in place of pseudo-Dice."""
    for method in methods.values():
        if isinstance(method, MonitorConfig) and method.monitor == MonitorConfig().monitor and not has_classes:
            method = method.model_copy(update={"monitor": "loss", "mode": "min"})
        setup = method.applied(setup)
    return setup


def make_phase(setup: Setup, stream: Stream, plan: Hyperparameters) -> Phase:
    """Return the update that minimises the setup's loss on the stream's batches."""
    return Phase(
        stream=setup.wrap_stream(stream),
        objective=lambda _, batch: setup.terms(batch),
        optimizer=Optimizer(plan.optimizer),
        schedule=plan.schedule,
        accumulate=plan.accumulate,
    )
