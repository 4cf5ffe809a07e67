"""What a method may change before the loop starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from segwright.config import Config
from segwright.engine.protocols import Plugin
from segwright.engine.terms import Term
from segwright.sampling.batch import Batch

Criterion = Callable[[Sequence[Tensor], Batch], dict[str, Term]]
"""From a network's outputs, the main one first, to named loss terms."""


@dataclass(frozen=True)
class Setup:
    """The parts that a task gives the loop. The network is still on the CPU."""

    network: nn.Module
    criterion: Criterion
    epoch: int = 1
    """The steps that draw each training case once."""
    plugins: tuple[Plugin, ...] = ()


class Method(Config):
    """A section of the plan, named after the method. `--with NAME` sets `enabled`."""

    enabled: bool = False

    def applied(self, setup: Setup) -> Setup:
        raise NotImplementedError


class Observer(Config):
    """A section of the plan that changes no weight, and so may differ when a run goes on."""
