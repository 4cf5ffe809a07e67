"""How an image's axes, channels and voxels are laid out on the screen."""

from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segwright import Volume

Array = NDArray[Any]
_THICK_RATIO = 1.5


class View:
    """Shows a volume's axes as (z, y, x), but with thick slices first. A scan faces the way that radiologists read."""

    def __init__(self, image: Volume) -> None:
        self._image = image
        spacing = np.array(image.spacing)
        cosines = image.affine[:3, : len(spacing)] / spacing
        single = [axis for axis, length in enumerate(image.shape) if length == 1][-1:] if len(spacing) == 3 else []
        axes = [axis for axis in range(len(spacing)) if axis not in single]
        worlds = max(permutations(range(3), len(axes)), key=lambda choice: np.abs(cosines[choice, axes]).sum())
        world_of = dict(zip(axes, worlds, strict=True))
        axes.sort(key=lambda axis: -world_of[axis])
        self._axis_of = dict(zip("zyx"[-len(axes) :], axes, strict=True))
        if len(axes) == 3 and spacing.max() > _THICK_RATIO * np.median(spacing):
            axes.sort(key=lambda axis: bool(spacing[axis] < spacing.max()))
        self._order = single + axes
        self._flipped = tuple(axis for axis in axes[-2:] if image.placed and cosines[world_of[axis], axis] > 0)
        self.scale = tuple(spacing[self._order] / spacing[axes].min())

    def show(self, stored: Array) -> Array:
        """Return one channel with the screen's axes."""
        return np.flip(stored, self._flipped).transpose(self._order)

    def store(self, shown: Array) -> Volume:
        """Return what is shown as a volume on the image's grid."""
        return self._image.holding(np.flip(shown.transpose(np.argsort(self._order)), self._flipped)[None])

    def show_mask(self, mask: Volume) -> Array:
        """Return a mask of the image, whose format may have another order of axes, with the screen's axes."""
        return self.show(mask.in_order(self._image.order).array.reshape(self._image.shape))

    def show_image(self) -> tuple[Array, dict[str, Any]]:
        """Return the image's pixels, and the arguments with which napari shows them as grey, colours or channels."""
        channels = [self.show(channel) for channel in self._image.array]
        are_bytes = channels[0].dtype == np.uint8
        if are_bytes and len(channels) in (2, 4) and channels[-1].min() == 255:
            channels.pop()
        if all(np.array_equal(channel, channels[0]) for channel in channels[1:]):
            return channels[0], {"rgb": False}
        if are_bytes and len(channels) == 3:
            return np.stack(channels, -1), {"rgb": True}
        return np.stack(channels), {"channel_axis": 0, "rgb": False}

    def locate(self, where: Mapping[str, Sequence[int]]) -> Array:
        """Return the first and the last index on the screen of a suggested part, as two rows."""
        last = np.array(self._image.shape) - 1
        corners = np.stack([0 * last, last])
        for letter, span in where.items():
            corners[:, self._axis_of.get(letter, self._order[0])] = span
        corners[:, self._flipped] = (last - corners[::-1])[:, self._flipped]
        return corners[:, self._order]


def measure_contrast(pixels: Array) -> tuple[float, float]:
    """Return the values to show as black and as white, which a few extreme pixels do not move."""
    sample = pixels.flat[np.random.default_rng(0).integers(pixels.size, size=2**16)]
    low, high = np.percentile(np.nan_to_num(sample.astype(np.float32)), [0.1, 99.9]).tolist()
    return low, high if high > low else low + 1
