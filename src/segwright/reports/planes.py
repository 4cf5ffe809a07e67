"""A case as a viewer shows it: upright, in up to three planes, and in true proportions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segwright.reports.drawing import size_for, to_bytes
from segwright.volumes.box import Array, Box, bounding_box
from segwright.volumes.orientation import canonical, extent_dims
from segwright.volumes.volume import Volume

_MARGIN, _LEAST_MARGIN = 0.2, 12
_LEAST_SLICES = 4
_SAMPLES = 30000
_CT_AIR, _CT_WINDOW = -900, 400


@dataclass(frozen=True)
class Plane:
    """The slices across one axis. Arrays are (channels, slices, height, width) and (slices, height, width)."""

    title: str
    image: Array | None
    masks: Sequence[Array]
    ends: Array | None
    size: tuple[int, ...]
    """The height and width to show it at."""
    marked: Array
    """For each slice, its voxels that any mask marks."""
    numbers: Sequence[int]
    """Each slice's place in the file, from 1."""

    def picture(self, index: int) -> Array:
        if self.image is None:
            return np.full((*self.masks[0].shape[1:], 3), 30, np.uint8)
        return to_bytes(self.image[:, index], self.ends)

    @property
    def fullest(self) -> int:
        return int(self.marked.argmax()) if self.marked.any() else len(self.marked) // 2


def planes(image: Volume | None, masks: Sequence[Volume], side: int, ignore: int | None = None) -> list[Plane]:
    """All lie on one grid. A volume is cut down to the surroundings of what the masks mark.

    Anatomy is shown as radiologists see it: the patient's right, or front, on the left.
    """
    orientation = canonical(masks[0], extent_dims(masks[0]))
    spacing: Array = np.array([masks[0].spacing[axis] for axis in orientation.order])
    labels = [orientation.apply(mask).array[0] for mask in masks]
    marked = np.logical_or.reduce([(label != 0) & (label != ignore) for label in labels])
    box, is_volume = Box.of(marked.shape), marked.ndim == 3
    if is_volume and (found := bounding_box(marked)):
        margin = max(_MARGIN * (spacing * found.shape).max(), _LEAST_MARGIN * spacing.min()) / spacing
        box = Box(
            *(
                tuple((end + sign * margin).round().astype(int).tolist())
                for end, sign in ((found.start, -1), (found.stop, 1))
            )
        )
        box = box.clipped(marked.shape)
    values = None if image is None else orientation.apply(image).read(box)
    labels, marked = [label[box.slices] for label in labels], marked[box.slices]
    ends, extent = None if values is None else _ends(values, marked), spacing * box.shape
    turn = slice(None, None, -1 if masks[0].placed else 1)

    def across(array: Array, axis: int) -> Array:
        array = np.moveaxis(array, axis - 3, -3) if is_volume else array[..., None, :, :]
        return array[..., turn, turn]

    def places(axis: int) -> range:
        return range(1, orientation.shape[axis] + 1)[:: -1 if orientation.order[axis] in orientation.flipped else 1]

    titles = ("Axial", "Coronal", "Sagittal") if masks[0].placed else ("Across z", "Across y", "Across x")
    axes = [a for a in range(3) if min(np.delete(box.shape, a)) >= _LEAST_SLICES] or [0] if is_volume else [0]
    return [
        Plane(
            titles[axis] if is_volume else "",
            None if values is None else across(values, axis),
            [across(label, axis) for label in labels],
            ends,
            size_for(np.delete(extent, axis) if is_volume else extent, side, extent.max()),
            np.count_nonzero(across(marked, axis), (1, 2)),
            places(axis)[box.slices[axis]] if is_volume else [1],
        )
        for axis in axes
    ]


def _ends(values: Array, marked: Array) -> Array:
    """Black and white. A colour picture keeps its levels, and CT gets a window round what is marked."""
    if values.dtype == np.uint8 and len(values) == 3:
        return np.array([[0, 255]])
    stride = (slice(None, None, max(round((marked.size / _SAMPLES) ** (1 / marked.ndim)), 1)),) * marked.ndim
    sample = values[: 3 if len(values) == 3 else 1, *stride]
    low, high = np.percentile(sample, [0.2, 99.8])
    if low < _CT_AIR and high > 0 and (inside := sample[:, marked[stride]]).size:
        first, last = np.percentile(inside, [5, 95])
        half = max(last - first, _CT_WINDOW) * 0.6
        low, high = (first + last) / 2 - half, (first + last) / 2 + half
    return np.array([[low, high] if low < high else [values.min(), values.max()]])
