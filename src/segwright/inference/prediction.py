"""The networks' outputs for one case, the prediction decoded from them, and how its maps are saved."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segwright.data.labels.scheme import LabelScheme
from segwright.inference.options import Options, PredictionSettings
from segwright.preprocessing.inverse import InverseTransform
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.orientation import Orientation, canonical_orientation
from segwright.volumes.resampling import Resize
from segwright.volumes.volume import Volume


@dataclass(frozen=True)
class Transform:
    """One test-time augmentation of a batch shaped (batch, channels, *spatial): flips, then a swap of y and x."""

    flips: tuple[int, ...]
    swaps: bool = False

    def apply(self, batch: Tensor) -> Tensor:
        batch = batch.flip([axis + 2 for axis in self.flips])
        return batch.transpose(-1, -2) if self.swaps else batch

    def undo(self, batch: Tensor) -> Tensor:
        batch = batch.transpose(-1, -2) if self.swaps else batch
        return batch.flip([axis + 2 for axis in self.flips])


@dataclass(frozen=True, kw_only=True)
class OutputSpec:
    """Describes a network's output channels to the sliding window, augmentation, blocks and exports."""

    names: Sequence[str]
    activate: Callable[[Tensor], Tensor]
    """Turns channels-first logits into the scores that are averaged."""
    meaning: str = ""
    """How to read the scores, for the users of an export."""
    classes: LabelScheme | None = None
    """Set if the scores are each voxel's probabilities of these classes. Confidence and uncertainty need it."""
    value_ranges: Sequence[tuple[int, int]] = ()
    """For each channel, the values that the scores 0 and 1 represent, if the scores are not probabilities."""
    reorient: Callable[[Tensor, Transform], Tensor] | None = None
    """Corrects the channels that depend on direction, such as offsets, in a batch whose transform was undone.

    It may work in place, and returns NaN where a transform leaves a channel without a value.
    """
    can_swap_yx: bool = True
    """Whether each channel that depends on y has a counterpart for x."""
    is_whole_image: bool = False
    """Whether each image is resized to one window."""

    @property
    def channels(self) -> int:
        return len(self.names)

    @property
    def is_sigmoid(self) -> bool:
        """Whether the channels are independent of each other, so that none stands for the background."""
        return self.classes is None or self.classes.regions

    def background(self, dims: int) -> Tensor:
        """Return the scores of a voxel that was cropped away, shaped (channels, 1, ...)."""
        scores = torch.zeros(self.channels, *[1] * dims)
        scores[0] = not self.is_sigmoid
        return scores


@dataclass(frozen=True)
class BlendedScores:
    """One image's scores on the network's grid, averaged over windows, test-time augmentation and the ensemble."""

    slabs: Iterable[Tensor]
    """Consecutive slabs across the first spatial axis, channels first. They are computed lazily and read once."""
    inverse: InverseTransform
    """The transform back to the image's grid."""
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
    """Continuous outputs on the image's grid, such as `probabilities`, by the name of their output folder."""
    values: dict[str, Any] = field(default_factory=dict)
    """Image-level results, such as the `count`, the `class` or the `boxes`."""
    confidence: float | None = None


def identity_transform(shape: Shape) -> InverseTransform:
    """Return the inverse transform for scores that already lie on the image's grid."""
    return InverseTransform(Orientation(shape, tuple(range(len(shape))), ()), Box.of(shape), Resize(shape, shape))


def quantise(values: Tensor) -> Array:
    """Return values from 0 to 1 as bytes from 0 to 255."""
    return values.clamp(0, 1).mul_(255).round_().to("cpu", torch.uint8).numpy()


def encode_map(name: str, volume: Volume, settings: PredictionSettings) -> Volume:
    """Return a map as it is saved. Only probabilities can become bytes, since the other maps have no bound."""
    factors = settings.per_axis("output_scale", len(volume.shape))
    if factors and set(factors) != {1}:
        volume = _rescale(volume, factors)
    if name == "probabilities" and settings.store == "uint8":
        return volume.holding(quantise(torch.from_numpy(volume.array.copy())))
    return volume


def _rescale(volume: Volume, factors: tuple[float, ...]) -> Volume:
    order = canonical_orientation(volume, len(volume.shape)).order
    shape = tuple(math.ceil(round(n * factors[order.index(axis)], 6)) for axis, n in enumerate(volume.shape))
    steps = np.ones(4)
    steps[: len(shape)] = np.divide(volume.shape, shape)
    change = np.diag(steps)
    change[:3, 3] = (steps[:3] - 1) / 2
    values = Resize(volume.shape, shape).values(torch.from_numpy(volume.array.copy())).numpy()
    return replace(volume, voxels=values, affine=volume.affine @ change, header=None)
