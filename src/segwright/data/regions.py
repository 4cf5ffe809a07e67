"""Measure the regions of a mask, one for each value: their sizes, positions and contacts."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np

from segwright.data.masks import COLOUR
from segwright.volumes.box import Array
from segwright.volumes.ids import compact, components, moments, sizes
from segwright.volumes.volume import Volume

MOST_IN_A_ROW = 52
"""The teeth of both dentitions."""

_MOST_VOXELS = 2**23
_SMALLEST_ANATOMY_MM = 0.05
_QUARTILE_RATIO = 4
_LARGEST_OVER_MEDIAN = 12
_PACKED = 0.3
_APART = 0.02
_ROW_WIDTH = 0.3
_FEWEST_FOR_A_FIT = 8
_FITTING = 0.8
_CORRELATED = 0.7
_STANDARD_ERRORS = 2.7


@dataclass(frozen=True)
class Regions:
    """The measurements of a mask's regions, with a row for each value but 0."""

    values: Array
    centres: Array
    """Shape (values, axes), in the label's unit."""
    voxels: Array
    is_cut: Array
    """Whether each reaches the image's border."""
    whole: float
    """The share of them that are one piece, but for specks."""
    filled: float
    """Their share of the voxels that count."""
    contact: float
    """The share of their outlines that lies on another region."""
    largest_body: float
    """The share of their voxels in the largest clump."""
    is_anatomy: bool
    """Whether the file states voxels of a size that scanners have, and microscopes do not."""

    @staticmethod
    def of(label: Volume, ignore: int | None) -> "Regions":
        """Measure a label. A large one is thinned first."""
        mask = label.array[0]
        step = math.ceil((mask.size / _MOST_VOXELS) ** (1 / mask.ndim))
        mask = mask[(slice(None, None, step),) * mask.ndim].squeeze()
        spacing = [size for size, length in zip(label.spacing, label.shape, strict=True) if length > step]
        counted = mask.size
        if ignore is not None:
            counted -= int(np.count_nonzero(mask == ignore))
            mask = np.where(mask == ignore, 0, mask)
        values, indices = compact(mask)
        sums = moments(indices)[1:]
        voxels = sums[:, 0]
        bodies = sizes(components(indices != 0))[1:]
        border = np.concatenate([indices.take([0, -1], axis).ravel() for axis in range(indices.ndim)])
        return Regions(
            values=values[1:],
            centres=sums[:, 1:] / voxels[:, None] * spacing,
            voxels=voxels,
            is_cut=np.isin(np.arange(1, len(values)), border),
            whole=np.count_nonzero(_largest_pieces(indices)[1:] > 0.9 * voxels) / max(len(voxels), 1),
            filled=voxels.sum() / max(counted, 1),
            contact=_contact(indices),
            largest_body=bodies.max(initial=0) / max(bodies.sum(), 1),
            is_anatomy=label.unit == "mm" and min(label.spacing) >= _SMALLEST_ANATOMY_MM,
        )

    def __len__(self) -> int:
        return len(self.values)

    @property
    def are_packed(self) -> bool:
        """Whether they divide up one or two bodies, as parcels do a brain."""
        may_be_cortex = self.is_anatomy and len(self) > _FEWEST_FOR_A_FIT  # whose parcels meet only by their rims
        return self.contact > (_APART if may_be_cortex else _PACKED) and self.largest_body > 0.4

    @property
    def are_apart(self) -> bool:
        """Whether they hardly touch."""
        return self.contact < _APART

    @property
    def are_alike(self) -> bool:
        """Whether they are of similar size. Those that the border cuts are left out, if enough others remain."""
        voxels = self.voxels if np.count_nonzero(~self.is_cut) < 4 else self.voxels[~self.is_cut]
        lower, median, upper = np.percentile(voxels, [25, 50, 75])
        return bool(upper < _QUARTILE_RATIO * lower and self.voxels.max() < _LARGEST_OVER_MEDIAN * median)

    @property
    def largest_id(self) -> int:
        """The largest value that is no colour."""
        is_colour = (self.values >= COLOUR) & (self.values < 2 * COLOUR)
        return int(self.values[~is_colour].max(initial=0))

    @property
    def are_in_order(self) -> bool:
        """Whether most lie next to the region of the next value, as teeth, ribs and vertebrae do."""
        if len(self) > MOST_IN_A_ROW:
            return False
        distances = np.linalg.norm(self.centres[:, None] - self.centres, axis=-1)
        nearest = np.sort(distances, axis=1)[:, 1]
        return bool(np.mean(np.diagonal(distances, 1) < 1.6 * np.maximum(nearest[1:], nearest[:-1])) >= 0.7)

    @property
    def are_a_row(self) -> bool:
        """Whether they follow each other at even steps along a line or an arch."""
        if not self.are_in_order:
            return False
        steps = np.linalg.norm(np.diff(self.centres, axis=0), axis=1)
        if np.mean(np.abs(steps - np.median(steps)) < 0.5 * np.median(steps)) < 0.7:
            return False
        left, lengths, _ = np.linalg.svd(self.centres - self.centres.mean(0), full_matrices=False)
        # A few points fit some parabola by chance, so they must lie on a line.
        degree = 2 if len(self) >= 2 * _FEWEST_FOR_A_FIT else 1
        width = _ROW_WIDTH if len(self) >= _FEWEST_FOR_A_FIT else _ROW_WIDTH / 2
        points = left * lengths
        for along in left.T[:degree]:
            curve = np.vander(along, degree + 1)
            if np.linalg.norm(points - curve @ np.linalg.lstsq(curve, points)[0]) < width * np.linalg.norm(lengths):
                return True
        return False


def are_counted(values: Collection[int]) -> bool:
    """Return whether the values run on with hardly a gap."""
    return int(max(values)) - int(min(values)) + 1 <= 1.1 * len(values)


def keep_their_places(labels: Sequence[Regions]) -> bool:
    """Return whether a value is found in the same place, or with the same size, from label to label.

    Agreement along one axis is not enough: objects that are numbered row by row have that too.
    """
    from scipy.linalg import subspace_angles  # SciPy is slow to import

    labels = [regions for regions in labels if regions.centres.shape[1] == labels[0].centres.shape[1]]
    # Many regions: an affine map must fit, whatever the orientation and the field of view.
    pairs = [_shared_features(first, second) for first, second in pairwise(labels)]
    fits = [
        np.cos(subspace_angles(first[:, 1:], second[:, 1:]).max(initial=0))
        for first, second in pairs
        if len(first) >= _FEWEST_FOR_A_FIT
    ]
    if fits and np.median(fits) > _FITTING:
        return True
    # Few regions: two features must correlate, over all pairs of labels together.
    pairs = [_shared_features(first, second) for first, second in combinations(labels, 2)]
    freedom = sum(max(len(first) - 1, 0) for first, _ in pairs)
    if freedom < _FEWEST_FOR_A_FIT:
        return False
    firsts, seconds = np.concatenate(pairs, axis=1)
    scales = np.linalg.norm(firsts, axis=0) * np.linalg.norm(seconds, axis=0)
    least = max(_CORRELATED, _STANDARD_ERRORS / math.sqrt(freedom))
    return bool(np.count_nonzero((firsts * seconds).sum(0) > least * scales) >= 2)


def _shared_features(first: Regions, second: Regions) -> tuple[Array, Array]:
    """Return for each the log size and the centre of the values that both have, less their mean."""
    _, first_rows, second_rows = np.intersect1d(first.values, second.values, return_indices=True)

    def features(regions: Regions, rows: Array) -> Array:
        table = np.column_stack([np.log(regions.voxels[rows]), regions.centres[rows]])
        return table - table.sum(0) / max(len(rows), 1)

    return features(first, first_rows), features(second, second_rows)


def _largest_pieces(indices: Array) -> Array:
    """Return the voxels in the largest connected piece of each number."""
    pieces = components(indices)
    owners = np.zeros(pieces.max() + 1, np.int32)
    owners[pieces] = indices
    largest = np.zeros(indices.max() + 1, np.int64)
    np.maximum.at(largest, owners, sizes(pieces))
    return largest


def _contact(indices: Array) -> float:
    between = 0
    outer = 0
    for axis in range(indices.ndim):
        lines = np.moveaxis(indices, axis, 0)
        changes = lines[1:] != lines[:-1]
        inner = int(np.count_nonzero(changes & (lines[1:] != 0) & (lines[:-1] != 0)))
        between += 2 * inner
        outer += int(np.count_nonzero(changes)) - inner
    return between / max(between + outer, 1)
