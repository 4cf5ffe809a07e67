"""Remove the smaller connected components of a class. Voxels that share a corner are connected, and ties are kept."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from segwright.data.labels.scheme import LabelScheme
from segwright.volumes.box import Array, bounding_box


def keep_largest(mask: Array, labels: LabelScheme, names: Collection[str]) -> None:
    """Remove all but the largest component of each named class or region from a mask of label values, in place."""
    for structure in labels.structures:
        if structure.name not in names:
            continue
        if structure.bit is None:
            keep_largest_component(mask, structure.values, labels.values[0])
        else:
            inside = structure.within(mask).view(np.uint8)
            keep_largest_component(inside, [1])
            mask[inside == 0] &= ~mask.dtype.type(1 << structure.bit)


@dataclass(frozen=True)
class StrayRemoval:
    """Removes, in place, the components of each class that are smaller than a fraction of its largest."""

    labels: LabelScheme
    fractions: Sequence[float]

    def __call__(self, mask: Array) -> None:
        for structure, fraction in zip(self.labels.structures, self.fractions, strict=True):
            if fraction:
                keep_largest_component(mask, structure.values, self.labels.values[0], fraction)


def keep_largest_component(mask: Array, values: Collection[int], background: int = 0, fraction: float = 1) -> None:
    """Remove the components of the union of those values that are below a fraction of the largest, in place."""
    inside = np.zeros(mask.shape, bool)
    for value in values:
        inside |= mask == value
    box = bounding_box(inside)
    if box is None:
        return
    ids, count = scipy.ndimage.label(inside[box.slices], np.ones((3,) * mask.ndim))
    sizes = np.zeros(count + 1, np.int64)
    for layer in ids:  # all at once, the ids would be copied as 64-bit integers
        sizes += np.bincount(layer.ravel(), minlength=count + 1)
    sizes[0] = 0
    mask[box.slices][((sizes > 0) & (sizes < fraction * sizes.max()))[ids]] = background
