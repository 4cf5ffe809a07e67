"""The base class of training methods, the `Setup` that they change before the loop starts, and the built-in list."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from pydantic.alias_generators import to_snake
from torch import Tensor, nn

from segwright.choices import Choices
from segwright.config import Config
from segwright.engine.hardware import channels_last
from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Phase
from segwright.engine.terms import Term
from segwright.errors import InputError
from segwright.networks.dendrites import Site
from segwright.networks.modules import list_outputs
from segwright.sampling.batch import Batch, Stream
from segwright.sampling.patches import PatchStream

Criterion = Callable[[Sequence[Tensor], Batch], dict[str, Term]]
"""Maps a network's outputs (the main output first) and their batch to named loss terms."""


def _forward_image(network: nn.Module, batch: Batch) -> list[Tensor]:
    image = batch.inputs["image"]
    return list_outputs(network(channels_last(image)), image)


@dataclass(frozen=True)
class Setup:
    """The network, the loss and the plug-ins of a run. The network is still on the CPU."""

    network: nn.Module
    criterion: Criterion
    epoch: int = 1
    """The number of steps per epoch, in which each training case is sampled once on average."""
    seed: int = 0
    metrics: tuple[str, ...] = ()
    """The names of the custom metrics."""
    previews: dict[str, int] = field(default_factory=dict)
    """By key in a batch's `extras`: the number of epochs in which those inputs are saved as a figure."""
    plugins: tuple[Plugin, ...] = ()
    streams: tuple[Callable[[Stream], Stream], ...] = ()
    """Each wraps the training stream."""
    passes: tuple[Callable[["Setup", Batch], Mapping[str, Term]], ...] = ()
    """Functions that return extra loss terms for a training batch. They receive the setup after all methods."""
    plain_pass: bool = True
    """Whether the criterion is also applied to the unchanged batch."""
    closing_steps: float = 0
    """What the plug-ins' `finish` costs, in training steps."""
    phases: tuple[Callable[["Setup", Sequence[Phase], PatchStream], Sequence[Phase]], ...] = ()
    """Functions that change the task's phases. They receive the final setup, and the unwrapped training stream."""
    validations: int = 1
    """The number of validations in the run, evenly spaced in progress."""
    is_timed: bool = False
    """Whether the budget is a time. If not, no decision may depend on timing."""
    grown: tuple[Site, ...] = ()
    """The dendrites that the network starts with."""
    forward: Callable[[Any, Batch], list[Tensor]] = _forward_image
    """Runs the network on a batch's inputs."""
    is_fixed: bool = False
    """Whether every step runs the same operations and no plug-in sees its gradients, so that a GPU may replay it."""
    has_exclusive_classes: bool = False
    """Whether the main output is the logits of a softmax over the target `classes`."""
    unlabelled: Stream | None = None
    """Patches of images without labels, if a method asks for them. Their target's weight is 0 beyond the image."""

    def outputs(self, batch: Batch) -> list[Tensor]:
        """Return the network's outputs for a batch, the main one first."""
        return self.forward(self.network, batch)

    def terms(self, batch: Batch) -> dict[str, Term]:
        """Return all the loss terms of a training batch."""
        terms = self.criterion(self.outputs(batch), batch) if self.plain_pass else {}
        for more in self.passes:
            terms |= more(self, batch)
        return terms

    def wrap_stream(self, stream: Stream) -> Stream:
        """Return the training stream as the methods change it."""
        for wrap in self.streams:
            stream = wrap(stream)
        return stream


@dataclass(frozen=True)
class CostFactors:
    """Cost multiples over the plain network: mean step time, peak step memory, and the final network's cost."""

    time: float = 1
    memory: float = 1
    final: float = 1


class Method(Config):
    """A change to how a run trains, with its settings: a section of the plan. `--with NAME` sets `enabled`."""

    enabled: bool = False
    apply_order: ClassVar[int] = 0
    """Built-in methods apply in ascending order, and then plug-ins. Their name is the class name in snake case."""
    changes_network: ClassVar[bool] = False
    """Whether it rebuilds the network during a run, which then cannot be compiled."""
    keeps_step_fixed: ClassVar[bool] = False
    """Whether a step that is fixed (see `Setup.is_fixed`) stays so."""
    validations: ClassVar[int] = 0
    """The number of validations that a run needs for this method to act."""
    uses_unlabelled: ClassVar[bool] = False
    """Whether it needs `Setup.unlabelled`."""
    least_batch: ClassVar[int] = 1
    least_steps: ClassVar[int] = 0
    """A budget that allows fewer steps is refused."""
    excludes: ClassVar[Mapping[str, str]] = {}
    """The sections of the plan that conflict with this method, each with the reason."""
    role: ClassVar[str] = ""
    """A job that only one method of a run may do. Two methods with the same role conflict."""

    def cost_factors(self) -> CostFactors:
        """Return what the method adds to the network's cost, for the planner."""
        return CostFactors()

    def choose_settings(self, choices: Choices, steps: int, memory_headroom: float) -> None:
        """Choose settings for a run of `steps` steps, whose device has `memory_headroom` times the memory it needs."""

    def applied(self, setup: Setup) -> Setup:
        """Return the setup as the method changes it."""
        raise NotImplementedError


class MethodPlugin(Plugin):
    """A built-in method's plug-in, whose state is saved under the method's name."""

    def __init__(self, config: Any, setup: Setup) -> None:
        super().__init__()
        self.name = to_snake(type(config).__name__)
        self.config = config
        self.setup = setup

    def finish(self, loop: Loop) -> None:
        if self.tensors:  # they are the weights of the final model
            loop.model.load_state_dict(self.tensors)


def require_compatible(methods: Mapping[str, Method]) -> None:
    """Refuse methods that cannot share a run."""
    roles: dict[str, str] = {}
    for name, method in methods.items():
        first = roles.setdefault(method.role, name) if method.role else name
        if first != name:
            pair = f"{first} and {name}".replace("_", "-")
            raise InputError(f"{pair} both {method.role}; leave one out, or set {first}.enabled=false.")
        for other, why in method.excludes.items():
            if other in methods:
                raise InputError(f"{name} and {other} cannot go together".replace("_", "-") + f": {why}.")


class Observer(Config):
    """A section of the plan that changes no weight, and so may differ when a run resumes."""


@cache
def built_in_methods() -> dict[str, type[Method]]:
    """Return the built-in methods (this package's classes with an `apply_order`) by name, in that order."""
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    values = [value for module in modules for value in vars(import_module(f"{__package__}.{module.name}")).values()]
    methods = [value for value in values if isinstance(value, type) and issubclass(value, Method) and value.apply_order]
    return {to_snake(method.__name__): method for method in sorted(methods, key=lambda method: method.apply_order)}
