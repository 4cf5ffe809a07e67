"""What a sample of sparse labels shows of how they were drawn."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from segwright.data.case import Case
from segwright.data.description import Description
from segwright.data.images.grids import match_grid
from segwright.data.images.loading import read_image
from segwright.data.labels.conventions import are_strokes, fullest_slices, sample_labels
from segwright.data.labels.objects_or_classes import numbers_objects
from segwright.data.scribbles import find_nearest_values, find_plane
from segwright.volumes.box import Array, bounding_box

_CLEAR_FRACTION = 0.85
_MIN_BACKGROUND_SPAN = 0.5  # of an image's side
_MIN_EDGE_RATIO = 1.2
_MIN_FACES_ACROSS_SLICES = 0.9  # for each drawn voxel: 2 on a single slice, and 1 on two neighbours
_VALUES_TO_JUDGE = 16
_PLANES_TO_JUDGE = 4


class Drawings:
    """A sample of the files in `scribbles/`, as they are stored."""

    def __init__(self, cases: Sequence[Case], description: Description, undrawn: int, background: int) -> None:
        self._images = {case.label: case.images for case in cases}
        self._sample = sample_labels([(case.label, None) for case in cases], replace(description, ignore=None))
        self._undrawn = undrawn
        self._special = {undrawn, background}
        self._stacks = [fullest_slices(label.volume.array[0], undrawn) for label in self._sample]

    def are_strokes(self) -> bool:
        """Return whether every class is drawn in thin lines."""
        values = sorted({value for label in self._sample for value in label.values} - self._special)
        return all(are_strokes(self._stacks, value) for value in values[:_VALUES_TO_JUDGE])

    def number_objects(self, description: Description) -> bool:
        """Return whether the drawn values are ids. Strokes never are."""
        plain = []
        for label in self._sample:
            mask = label.volume.holding(label.volume.array * ~np.isin(label.volume.array, [*self._special]))
            plain.append(replace(label, volume=mask, values=label.values - self._special | {0}))
        return not self.are_strokes() and numbers_objects(plain, replace(description, ignore=None))

    def lie_in_slices(self) -> bool:
        """Return whether the drawings are one or two slices thick, in volumes."""
        faces = 0
        voxels = 0
        for label in self._sample:
            is_drawn = label.volume.array[0] != self._undrawn
            voxels += int(is_drawn.sum())
            if is_drawn.ndim == 3 and min(is_drawn.shape) > 2:
                padded = np.pad(is_drawn, 1)
                faces += max(int(np.diff(padded, axis=axis).sum()) for axis in range(3))
        return faces > _MIN_FACES_ACROSS_SLICES * voxels

    def follow_edges(self) -> bool:
        """Return whether the drawings end at edges of their images, as whole regions do and dabs of a brush do not."""
        sums = np.zeros((2, 3))
        for label in self._sample:
            paths = self._images[label.path]
            image = match_grid(
                read_image(paths, trust_grid=True), label.volume, (paths[0], label.path), trust_grid=None
            )
            is_drawn = label.volume.array[0] != self._undrawn
            axes = find_plane(is_drawn)
            greys, masks = (_list_planes(each, axes) for each in (image.array.mean(0, dtype=np.float32), is_drawn))
            for index in np.argsort(-masks.sum((1, 2)))[:_PLANES_TO_JUDGE]:
                sums += _sum_gradients(greys[index], masks[index]) if masks[index].any() else 0
        inside, border, outside = sums[0] / np.maximum(sums[1], 1)
        return bool(border > _MIN_EDGE_RATIO * (inside + outside) / 2 and border > max(inside, outside))

    def find_outermost(self) -> int | None:
        """Return the value that spans much of the images, and is the nearest along nearly all of their borders."""
        planes = [plane for stack in self._stacks for plane in stack if len(np.unique(plane)) > 2]
        votes: Counter[int] = Counter()
        for plane in planes:
            nearest = find_nearest_values(plane, plane != self._undrawn, (1, 1))
            votes.update(np.concatenate([nearest[[0, -1]].ravel(), nearest[:, [0, -1]].ravel()]).tolist())
        value = next((value for value, count in votes.items() if count > _CLEAR_FRACTION * votes.total()), None)
        boxes = [(bounding_box(plane == value), plane.shape) for plane in planes]
        spans = [max(np.divide(box.shape, shape)) if box else 0 for box, shape in boxes]
        return value if spans and np.median(spans) > _MIN_BACKGROUND_SPAN else None


def _list_planes(array: Array, axes: tuple[int, ...]) -> Array:
    return np.moveaxis(array, axes, (-2, -1)).reshape(-1, *(array.shape[axis] for axis in axes))


def _sum_gradients(grey: Array, mask: Array) -> Array:
    """Return the summed gradient and the pixels of three bands: inside the mask's border, on it, and outside it."""
    gradient = scipy.ndimage.gaussian_gradient_magnitude(grey, 0.7) / (grey.std() or 1)
    depth = scipy.ndimage.distance_transform_edt(mask) - scipy.ndimage.distance_transform_edt(~mask)
    bands = [(depth >= 3) & (depth < 5), np.abs(depth) < 1.5, (depth <= -3) & (depth > -5)]
    return np.array([[gradient[band].sum() for band in bands], [band.sum() for band in bands]])
