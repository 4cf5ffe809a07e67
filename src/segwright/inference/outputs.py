"""All that the sliding window, test-time augmentation, blocks and exports know of a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from segwright.data.labels.scheme import LabelScheme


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
    """What a network's output channels are."""

    names: Sequence[str]
    """One for each channel."""
    activate: Callable[[Tensor], Tensor]
    """Turns channels-first logits into the scores that are averaged."""
    meaning: str = ""
    """How to read the scores, for the users of an export."""
    classes: LabelScheme | None = None
    """Set if the scores are each voxel's probabilities of these classes. Confidence and uncertainty need that."""
    value_ranges: Sequence[tuple[int, int]] = ()
    """What the scores 0 and 1 stand for in each channel, if that is not a probability."""
    reorient: Callable[[Tensor, Transform], Tensor] | None = None
    """Corrects the channels that depend on direction, such as offsets, in a batch whose transform was undone.

    It may work in place, and gives NaN where a transform leaves a channel without a value.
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
