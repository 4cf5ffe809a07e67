"""What flows from the data into a training step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Target:
    values: Tensor
    """Shape (samples, channels, ...)."""
    weight: Tensor
    """Broadcasts to `values`. Padding and ignored voxels have weight 0."""


@dataclass(frozen=True)
class Batch:
    inputs: Mapping[str, Tensor]
    targets: Mapping[str, Target]
    source: str = ""
    """Which body of data the batch came from, for objectives that treat several differently."""
    cases: tuple[str, ...] = ()
    """Where each sample came from, for messages."""


class Stream(Protocol):
    def batch(self, step: int, rank: int, world: int) -> Batch:
        """That rank's share of the batch, on the training device. A pure function of its arguments."""
