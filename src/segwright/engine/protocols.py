"""The values that pass between the loop and its plug-ins: phases, reports and requests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from segwright.engine.optimizers import Optimizer
from segwright.engine.schedules import Schedule
from segwright.engine.terms import Objective
from segwright.logs import log
from segwright.sampling.batch import Stream


class Readback:
    """A copy of a tensor to the host that runs in the background."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.detach().to("cpu", non_blocking=not values.is_mps)
        self._arrival = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def wait(self) -> list[float]:
        """Return the values, once they have arrived."""
        if self._arrival:
            self._arrival.synchronize()
        return self._values.tolist()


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
    """Returns whether this phase updates the parameter with a given name."""
    start: float = 0.0
    """The progress from which the phase runs."""
    is_active: Callable[[], bool] = lambda: True
    """Returns whether the phase runs in the next step. All ranks must agree."""
    is_fixed: bool = False
    """Whether every update runs the same operations and no plug-in sees its gradients, so that a GPU may replay it."""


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
    """The line that this step adds to the history, if any."""
    pictures: dict[tuple[str, str], Any] = field(default_factory=dict)
    """RGB figures, as uint8 arrays of shape (height, width, 3), by split and kind."""
    histograms: dict[str, Tensor] = field(default_factory=dict)
    """Samples of values, by name."""

    def log_event(self, text: str) -> None:
        """Report a training event to the terminal, the history and the report."""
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
    """A plug-in's request to reset the optimizers and restart the schedules, perhaps with another network."""

    structure: Mapping[str, Any] = field(default_factory=dict)
    """Architecture settings for the loop's `reshape`, saved with the weights so that the network can be rebuilt."""
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    """Weights that are loaded by name once the network has its new architecture."""
    until: float = 1.0
    """The progress at which the restarted schedules end."""
    afresh: bool = False
    """Whether training restarts from scratch, so that earlier scores do not count."""
