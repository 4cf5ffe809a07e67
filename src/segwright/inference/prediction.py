"""What the networks put out for one case, and what a task makes of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from segwright.inference.options import Options
from segwright.preprocessing.inverse import InverseTransform
from segwright.volumes.volume import Volume


@dataclass(frozen=True)
class BlendedScores:
    """One image's scores on the network's grid, averaged over windows, test-time augmentation and the ensemble."""

    slabs: Iterable[Tensor]
    """Consecutive slabs across the first spatial axis, channels first. They are computed as they are read, once."""
    inverse: InverseTransform
    """The way back to the image's grid."""
    image: Volume
    options: Options
    are_logits: bool = False
    """Whether the activation is still to be applied, as for nnU-Net's models."""

    def join(self) -> Tensor:
        """Return all the scores on the CPU, shaped (channels, *spatial). A whole-image output fills its channel."""
        return torch.cat([slab.cpu() for slab in self.slabs], 1)


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A model's result for one case. Each task fills in the parts that it has."""

    mask: Volume | None = None
    """One channel on the image's grid: label values, object ids, or a bit for each of several overlapping masks."""
    maps: dict[str, Volume] = field(default_factory=dict)
    """Continuous outputs on the image's grid, such as `probabilities`, by the name of the folder that they go in."""
    values: dict[str, Any] = field(default_factory=dict)
    """What is said of the image as a whole, such as its `count`, its `class` or its `boxes`."""
    confidence: float | None = None
