"""The values that pass between the loop and its plug-ins: phases, reports and requests."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from segwright.engine.optimizers import Optimizer
from segwright.engine.readback import Readback
from segwright.engine.schedules import Schedule
from segwright.engine.terms import Objective
from segwright.sampling.batch import Stream

if TYPE_CHECKING:
    from segwright.engine.loop import Loop

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Phase:
    """One update of a step. A step runs its phases in order; phases that share a stream see the same batches."""

    name: str = "main"
    stream: Stream
    objective: Objective
    optimizer: Optimizer
    schedule: Schedule
    accumulate: int = 1
    """The number of batches whose gradients are averaged into the update."""
    trains: Callable[[str], bool] = lambda name: True
    """Chooses by name the parameters that this phase changes."""
    start: float = 0.0
    """The progress from which it takes part."""
    is_active: Callable[[], bool] = lambda: True
    """Whether it takes part in the coming step. All ranks must answer alike."""


@dataclass(frozen=True)
class Update:
    """What one phase did in a step. On a GPU, reading its terms or its norm waits for that step to end."""

    names: Sequence[str]
    numbers: Readback
    """The value of each named term, then the gradient's norm."""
    cases: Sequence[str]
    lr: float
    data_seconds: float
    dropped: bool = False

    @property
    def terms(self) -> Mapping[str, float]:
        """Each loss term, weighted, so that they add up to the loss. Empty if the update was dropped."""
        return {} if self.dropped else dict(zip(self.names, self.numbers.wait(), strict=False))

    @property
    def gradient_norm(self) -> float:
        """The joint L2 norm of the gradients, before clipping."""
        return self.numbers.wait()[-1]

    @property
    def samples(self) -> int:
        """The number of samples that were trained on."""
        return 0 if self.dropped else len(self.cases)

    @property
    def loss(self) -> float:
        return sum(self.terms.values())


@dataclass
class Report:
    """What one finished step did, and what plug-ins add to it."""

    updates: Mapping[str, Update]
    seconds: float
    measured: dict[str, Any] = field(default_factory=dict)
    """Plain data that plug-ins add, for the plug-ins after them. It goes into the history."""
    logged: dict[str, Any] = field(default_factory=dict)
    """The history's line, if one ends with this step."""
    pictures: dict[tuple[str, str], Any] = field(default_factory=dict)
    """Arrays of (height, width, 3) bytes, by split and kind."""
    histograms: dict[str, Tensor] = field(default_factory=dict)
    """Samples of values, by name."""

    def tell(self, text: str) -> None:
        """Report an event in the run's course to the terminal, the history and the report."""
        log.info("%s", text)
        self.measured.setdefault("events", []).append(text)


@dataclass(frozen=True)
class Stop:
    """A plug-in's request to end the run before its budget."""

    reason: str
    finished: bool = True
    """Whether the run is then complete. If not, the same command resumes it."""


@dataclass(frozen=True, kw_only=True)
class Restart:
    """A plug-in's request to empty the optimizers and start the schedules again, perhaps with another network."""

    structure: Mapping[str, Any] = field(default_factory=dict)
    """Plain data for the loop's `reshape`. It is saved with the weights, so that their network can be built again."""
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    """Loaded by name once the network has its new shape."""
    until: float = 1.0
    """The progress at which the restarted schedules end."""
    afresh: bool = False
    """Whether nothing that was learnt is kept, so that earlier scores are void."""


class Plugin:
    """The base class of plug-ins, which read the loop, and return a request to change its course.

    Every rank has its own, and they must all decide alike. Only rank 0's state is saved.
    """

    name: str = "Plugin"
    """The key under which its state is saved. By default, the name of its class."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        """Plain data that is saved in each checkpoint and restored on resuming."""
        self.tensors: dict[str, Tensor] = {}
        """Saved and restored likewise. They come back on the CPU."""

    def restart(self, loop: "Loop") -> Restart | None:
        """Return a request to restart, or None. Called before each step, and before `finish` at progress 1."""
        return None

    def restarted(self, loop: "Loop", request: Restart) -> None:
        """Called after any plug-in's restart, which may have changed the weights or the learning rate."""

    def before_step(self, loop: "Loop") -> None:
        """Called before each step, which `loop.step` does not count yet."""

    def before_update(self, loop: "Loop", scale: float) -> None:
        """Called when a phase's gradients are pooled and not yet clipped. They are `scale` times the true ones."""

    def rate(self, loop: "Loop", planned: float, base: float) -> float:
        """Return an update's learning rate, given that of the schedule and earlier plug-ins, and the optimizer's."""
        return planned

    def finish(self, loop: "Loop") -> None:
        """Called at the end, after the last checkpoint is saved. It may change the weights of the final model."""

    def after_step(self, loop: "Loop", report: Report) -> Stop | None:
        """Return a request to stop, or None. `loop.step` and `loop.progress`, 1 at the end, count this step."""
        return None
