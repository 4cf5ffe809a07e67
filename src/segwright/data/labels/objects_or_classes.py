"""Decide whether the values in masks are object ids or classes.

Classes keep their values and positions from case to case. Objects are connected, similar, and renumbered in each case.
If there is only one label, the decision rests on its geometry and its voxel size.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Literal

import numpy as np

from segwright.data.description import MAX_CLASSES, Description
from segwright.data.labels.conventions import SampledLabel
from segwright.data.labels.objects import FILLED_FRACTION
from segwright.data.labels.values import COLOUR_OFFSET
from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.box import Array
from segwright.volumes.ids import compact_ids, compute_moments, count_voxels, label_components
from segwright.volumes.volume import Volume

_MAX_ROW_REGIONS = 52  # the teeth of both dentitions
_MIN_SCAN_SPACING_MM = 0.05
_MIN_PACKED_CONTACT = 0.3
_MAX_APART_CONTACT = 0.02
_MAX_ROW_WIDTH = 0.3
_MIN_FIT_POINTS = 8
_MIN_STANDARD_ERRORS = 2.7
_MIN_VALUES = 4
_SEVERAL = 8
_MANY = 20
_Verdict = tuple[Literal["objects", "classes", "unclear"], str]  # the decision, and its reason for the user


@dataclass(frozen=True)
class Regions:
    """The measurements of a mask's regions, with a row for each non-zero value."""

    values: Array
    centres: Array  # shape (values, axes), in the label's unit
    voxels: Array
    is_cut: Array  # whether each region touches the image's border
    connected: float  # the fraction of regions that are one component, ignoring specks
    filled: float  # the fraction of non-ignored voxels that are foreground
    contact: float  # the fraction of the regions' outlines that touches another region
    largest_body: float  # the fraction of the foreground in its largest connected component
    largest_id: int  # the largest value that is not a packed colour
    is_anatomy: bool  # whether the voxel size is typical of a scanner rather than a microscope

    def __len__(self) -> int:
        return len(self.values)

    @property
    def are_packed(self) -> bool:
        """Whether the regions partition one or two bodies, as parcels do a brain."""
        may_be_cortex = self.is_anatomy and len(self) > _MIN_FIT_POINTS  # cortical parcels touch only at their edges
        return self.contact > (_MAX_APART_CONTACT if may_be_cortex else _MIN_PACKED_CONTACT) and self.largest_body > 0.4

    @property
    def are_apart(self) -> bool:
        return self.contact < _MAX_APART_CONTACT

    @property
    def are_alike(self) -> bool:
        """Whether the regions are of similar size. Regions at the border are excluded if enough others remain."""
        voxels = self.voxels if np.count_nonzero(~self.is_cut) < 4 else self.voxels[~self.is_cut]
        lower, median, upper = np.percentile(voxels, [25, 50, 75])
        return bool(upper < 4 * lower and self.voxels.max() < 12 * median)

    @property
    def are_in_order(self) -> bool:
        """Whether most regions lie next to the region of the next value, as teeth, ribs and vertebrae do."""
        if len(self) > _MAX_ROW_REGIONS:
            return False
        distances = np.linalg.norm(self.centres[:, None] - self.centres, axis=-1)
        nearest = np.sort(distances, axis=1)[:, 1]
        return bool(np.mean(np.diagonal(distances, 1) < 1.6 * np.maximum(nearest[1:], nearest[:-1])) >= 0.7)

    @property
    def are_a_row(self) -> bool:
        """Whether the regions follow each other at even steps along a line or an arch."""
        steps = np.linalg.norm(np.diff(self.centres, axis=0), axis=1)
        if not self.are_in_order or np.mean(np.abs(steps - np.median(steps)) < 0.5 * np.median(steps)) < 0.7:
            return False
        left, lengths, _ = np.linalg.svd(self.centres - self.centres.mean(0), full_matrices=False)
        # A few points fit some parabola by chance, so they must lie on a line.
        degree = 2 if len(self) >= 2 * _MIN_FIT_POINTS else 1
        width = _MAX_ROW_WIDTH if len(self) >= _MIN_FIT_POINTS else _MAX_ROW_WIDTH / 2
        points = left * lengths
        curves = [np.vander(along, degree + 1) for along in left.T[:degree]]
        misfit = min(np.linalg.norm(points - curve @ np.linalg.lstsq(curve, points)[0]) for curve in curves)
        return bool(misfit < width * np.linalg.norm(lengths))


def _measure_regions(label: Volume, ignore: int | None) -> Regions:
    mask = label.array[0]
    step = math.ceil((mask.size / 2**23) ** (1 / mask.ndim))  # subsample a large mask
    mask = mask[(slice(None, None, step),) * mask.ndim].squeeze()
    spacing = [size for size, length in zip(label.spacing, label.shape, strict=True) if length > step]
    counted = mask.size
    if ignore is not None:
        counted -= int(np.count_nonzero(mask == ignore))
        mask = np.where(mask == ignore, 0, mask)
    values, indices = compact_ids(mask)
    sums = compute_moments(indices)[1:]
    voxels = sums[:, 0]
    bodies = count_voxels(label_components(indices != 0))[1:]
    components = label_components(indices)
    owners = np.zeros(components.max() + 1, np.int32)
    owners[components] = indices
    largest_components = np.zeros(len(values), np.int64)
    np.maximum.at(largest_components, owners, count_voxels(components))
    border = np.concatenate([indices.take([0, -1], axis).ravel() for axis in range(indices.ndim)])
    return Regions(
        values=values[1:],
        centres=sums[:, 1:] / voxels[:, None] * spacing,
        voxels=voxels,
        is_cut=np.isin(np.arange(1, len(values)), border),
        connected=np.count_nonzero(largest_components[1:] > 0.9 * voxels) / max(len(voxels), 1),
        filled=voxels.sum() / max(counted, 1),
        contact=_measure_contact(indices),
        largest_body=bodies.max(initial=0) / max(bodies.sum(), 1),
        largest_id=int(values[(values < COLOUR_OFFSET) | (values >= 2 * COLOUR_OFFSET)].max()),
        is_anatomy=label.unit == "mm" and min(label.spacing) >= _MIN_SCAN_SPACING_MM,
    )


def _are_consecutive(values: Collection[int]) -> bool:
    return int(max(values)) - int(min(values)) + 1 <= 1.1 * len(values)


def _have_stable_positions(labels: Sequence[Regions]) -> bool:
    """Return whether each value keeps its position or size from label to label."""
    from scipy.linalg import subspace_angles  # SciPy is slow to import

    labels = [regions for regions in labels if regions.centres.shape[1] == labels[0].centres.shape[1]]
    # Many regions: an affine map must fit, whatever the orientation and the field of view.
    pairs = [(_shared_features(a, b), _shared_features(b, a)) for a, b in pairwise(labels)]
    angles = [subspace_angles(a[:, 1:], b[:, 1:]).max(initial=0) for a, b in pairs if len(a) >= _MIN_FIT_POINTS]
    if angles and np.median(np.cos(angles)) > 0.8:
        return True
    # Few regions: two features must correlate over all pairs. One is not enough: objects may be numbered row by row.
    pairs = [(_shared_features(a, b), _shared_features(b, a)) for a, b in combinations(labels, 2)]
    degrees_of_freedom = sum(max(len(first) - 1, 0) for first, _ in pairs)
    if degrees_of_freedom < _MIN_FIT_POINTS:
        return False
    firsts, seconds = np.concatenate(pairs, axis=1)
    scales = np.linalg.norm(firsts, axis=0) * np.linalg.norm(seconds, axis=0)
    min_correlation = max(0.7, _MIN_STANDARD_ERRORS / math.sqrt(degrees_of_freedom))
    return bool(np.count_nonzero((firsts * seconds).sum(0) > min_correlation * scales) >= 2)


def _shared_features(regions: Regions, other: Regions) -> Array:
    """Return the mean-centred log size and centre of each region whose value also occurs in `other`."""
    table = np.column_stack([np.log(regions.voxels), regions.centres])[np.isin(regions.values, other.values)]
    return table - table.sum(0) / max(len(table), 1)


def _measure_contact(indices: Array) -> float:
    between = 0
    outer = 0
    for axis in range(indices.ndim):
        lines = np.moveaxis(indices, axis, 0)
        changes = lines[1:] != lines[:-1]
        inner = int(np.count_nonzero(changes & (lines[1:] != 0) & (lines[:-1] != 0)))
        between += 2 * inner
        outer += int(np.count_nonzero(changes)) - inner
    return between / max(between + outer, 1)


def may_number_objects(description: Description) -> bool:
    """Return whether the values may be object ids. If several values have names, they are classes."""
    return not (len(description.classes) > 1 or description.named or description.drawn or description.overlap)


def numbers_objects(sample: Sequence[SampledLabel], description: Description) -> bool:
    """Return whether the labels' values are object ids, and log why. Refuse ambiguous labels."""
    if description.object_masks or not may_number_objects(description):
        return description.object_masks
    value_sets = [label.values - {0, description.ignore} for label in sample]
    count = max(map(len, value_sets), default=0)
    varied = [label for label, values in zip(sample, value_sets, strict=True) if len(values) >= _MIN_VALUES]
    measured = [_measure_regions(label.volume, description.ignore) for label in varied]
    labels = [regions for regions in measured if len(regions) >= _MIN_VALUES]
    if not labels:
        return False
    kind, reason = _judge(labels, [values for values in value_sets if values])
    if kind == "unclear":
        path = max(sample, key=lambda label: len(label.values)).path
        raise InputError(
            f"{path}: its {count} values may be classes or numbered objects: {reason}. Give --task semantic if a value "
            "means the same in every image, and otherwise --task instances."
        )
    if kind == "objects":
        log.info("The labels' values are taken for objects: %s. If they are classes, give --task semantic.", reason)
    elif count >= _SEVERAL:
        log.info("The labels' values are taken for classes: %s. If they number objects, give --task instances.", reason)
    return kind == "objects"


def _judge(labels: Sequence[Regions], value_sets: Sequence[frozenset[int]]) -> _Verdict:
    fullest = max(labels, key=len)
    connected = np.average([regions.connected for regions in labels], weights=list(map(len, labels)))
    if connected < (0.5 if fullest.filled > FILLED_FRACTION or len(fullest) > _MAX_ROW_REGIONS else 0.8):
        return "classes", "many lie in several pieces"
    if len(fullest) > MAX_CLASSES:
        return "objects", "there are thousands"
    if 2 * sum(regions.are_a_row for regions in labels) > len(labels):
        return "classes", "they follow each other in a row, as teeth and vertebrae do"
    if len(value_sets) == 1:
        return _judge_one_label(fullest)
    are_the_same = min(map(len, value_sets)) >= 0.95 * len(frozenset().union(*value_sets))
    if _have_stable_positions(labels):
        return _judge_recurring(fullest, are_the_same=are_the_same)
    if are_the_same:
        return _judge_same_values(fullest, len(value_sets))
    return _judge_changing_values(labels, value_sets)


def _judge_one_label(regions: Regions) -> _Verdict:
    count = len(regions)
    is_gapless = _are_consecutive(regions.values)
    if count >= _MANY and regions.largest_id > 2**16 and (regions.filled > FILLED_FRACTION or not regions.are_packed):
        return "objects", "they are many, with very large ids"
    if count >= _MANY and regions.are_packed:
        if regions.is_anatomy:
            return "classes", "they divide up one body, at the voxel size of a scan"
        if regions.filled > FILLED_FRACTION or regions.largest_body < 0.9:
            return "objects", "many lie side by side all over the image"
        return "unclear", "they divide up one body, as an atlas's parcels and a colony's cells both do"
    is_volume = regions.centres.shape[1] == 3
    if (regions.is_anatomy and count < _MANY) or (is_volume and count < _SEVERAL):
        return "classes", "they are few for a scan or a volume"
    if regions.is_anatomy and is_volume and regions.are_alike and count > _MAX_ROW_REGIONS:
        return "unclear", "they are alike and apart, as cells are, but at the voxel size of a scan"
    if regions.are_alike and count > _MIN_VALUES and not regions.are_packed and (is_gapless or count >= _MANY):
        return "objects", "they are alike, and each is one piece"
    if count >= _SEVERAL and regions.are_apart and (is_gapless or count >= _MANY):
        return "objects", "they lie apart, and each is one piece"
    if not regions.is_anatomy and ((count >= _MANY and is_gapless) or (count >= _SEVERAL and regions.largest_id > 255)):
        return "objects", "they are many, and each is one piece"
    if regions.are_alike and count >= _SEVERAL and not regions.are_packed:
        return "unclear", "they are alike, as cells are, but skip values, as the organs in one slice do"
    return "classes", "they differ in size or skip values, as organs do"


def _judge_recurring(fullest: Regions, *, are_the_same: bool) -> _Verdict:
    """Judge regions that keep their positions, as classes do, but also cells tracked through frames or sections."""
    may_be_cells = not fullest.is_anatomy and len(fullest) >= _MANY
    if may_be_cells and fullest.filled > FILLED_FRACTION and not (are_the_same and _are_consecutive(fullest.values)):
        return "objects", "many fill each image, as the cells in serial sections do"
    is_scattered = fullest.are_alike and not fullest.are_packed and not fullest.are_in_order
    if may_be_cells and is_scattered and (_are_consecutive(fullest.values) or len(fullest) > _MAX_ROW_REGIONS):
        if are_the_same:
            return "unclear", "they look like cells, but each keeps its place in every image"
        return "objects", "they are many, alike and apart, as tracked cells are"
    return "classes", "each keeps its place from case to case"


def _judge_same_values(fullest: Regions, cases: int) -> _Verdict:
    if cases == 2 and _judge_one_label(fullest)[0] == "objects":  # two images may have equal object counts
        return "objects", "they are alike, and lie elsewhere in each case"
    if len(fullest) < _SEVERAL or (not fullest.are_alike and len(fullest) < _MANY):
        return "classes", "every case has the same few"
    may_be_organs = fullest.are_packed or not (fullest.are_alike or fullest.are_apart)
    if fullest.is_anatomy and fullest.largest_id <= 2**16 and may_be_organs:
        return "unclear", "every case has the same values, but in other places"
    return "objects", "each is one piece, and lies elsewhere in each case"


def _judge_changing_values(labels: Sequence[Regions], value_sets: Sequence[frozenset[int]]) -> _Verdict:
    """Judge cases whose values differ: either objects numbered per case, or classes that are not all in view."""
    fullest = max(labels, key=len)
    are_alike = 2 * sum(regions.are_alike and not regions.are_packed for regions in labels) >= len(labels)
    are_numbered_per_case = np.mean([min(values) <= 2 and _are_consecutive(values) for values in value_sets]) > 0.8
    is_enough = len(fullest) >= _MANY if fullest.is_anatomy and not fullest.are_apart else len(fullest) >= _SEVERAL
    if are_numbered_per_case and (is_enough or (are_alike and (len(labels) > 2 or not fullest.is_anatomy))):
        return "objects", "each is one piece, and each case counts its own"
    are_unique = len(frozenset().union(*value_sets)) > 0.9 * sum(map(len, value_sets))
    if are_alike and len(value_sets) > 2 and len(fullest) >= (_SEVERAL if are_unique else _MANY):
        return "objects", "they are alike, and lie elsewhere in each case"
    kinds = [_judge_one_label(regions)[0] for regions in labels]
    if 2 * kinds.count("objects") >= len(kinds):
        return "objects", "each is one piece, and they differ from case to case"
    if 2 * kinds.count("classes") < len(kinds):
        return "unclear", "they are alike, as cells are, but no case counts them from 1"
    return "classes", "they differ in size or skip values, as organs do"
