"""Keeping only the largest connected part. Voxels that share a corner are connected, and ties all stay."""

from collections.abc import Collection, Sequence

import numpy as np

from segwright.data.labels import LabelScheme
from segwright.volumes.box import Array, bounding_box


def keep_largest(classes: Array, labels: LabelScheme, names: Collection[str]) -> None:
    """In place, for each of the named structures."""
    for structure in (structure for structure in labels.structures if structure.name in names):
        if structure.bit is None:
            keep_largest_of(classes, [index for index, value in enumerate(labels.values) if value in structure.values])
        else:
            keep_largest_of(own := structure.within(classes).view(np.uint8), [1])
            classes[own == 0] &= ~classes.dtype.type(1 << structure.bit)


def keep_largest_of(classes: Array, members: Sequence[int]) -> None:
    """In place, for those class indices together."""
    from scipy.ndimage import label

    table = np.isin(np.arange(int(classes.max()) + 1), members)
    if box := bounding_box(table[classes]):
        part = classes[box.slices]
        numbers, count = label(table[part], np.ones((3,) * part.ndim))
        sizes = sum(np.bincount(layer.ravel(), minlength=count + 1) for layer in numbers) * (np.arange(count + 1) > 0)
        part[((sizes > 0) & (sizes < sizes.max()))[numbers]] = 0
