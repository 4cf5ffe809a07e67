"""Put one volume on the grid of another: by reordering axes if the grids coincide, or else by resampling."""

from dataclasses import replace
from itertools import product

import numpy as np

from segwright.errors import InputError, format_shape
from segwright.logs import log
from segwright.volumes.box import Array
from segwright.volumes.formats.header import ImageHeader, get_header
from segwright.volumes.formats.orientation_tag import invert_orientation, orient_volume
from segwright.volumes.orientation import corner_offsets, matching_orientation
from segwright.volumes.volume import Volume

Names = tuple[object, object]  # the names of a volume and of its reference, for messages
NAME_AXES_REMEDY = "Save each stack as ImageJ TIFF or OME-TIFF, with its axes named: ZYX for slices, CYX for channels."
_GRID_TOLERANCE_VOXELS = 0.25
_ORIGIN_TOLERANCE_VOXELS = 1.01  # writers differ over whether an origin is a voxel's centre or its corner
_MIN_FIT = 0.25  # fraction of the variance explained
_MIN_FIT_RATIO = 3  # the better fit divided by the worse


def require_same_shape(volume: Volume, reference: Volume, names: Names) -> None:
    """Refuse two volumes whose shapes differ by more than the order of their axes. Only their headers are read."""
    if sorted(_squeeze_shape(volume)) != sorted(_squeeze_shape(reference)):
        raise _shape_error(volume, reference, names)


def can_resample(volume: Volume, reference: Volume) -> bool:
    """Return whether both volumes have a position in world space, and the same number of axes."""
    return volume.placed and reference.placed and len(volume.shape) == len(reference.shape)


def is_slicer_segmentation(label: Volume) -> bool:
    """Return whether 3D Slicer saved the label. Its grid may then differ, often cropped to the annotation."""
    return getattr(label.header, "is_segmentation", False)


def same_grid(volume: Volume, reference: Volume) -> bool:
    """Return whether the headers of two volumes with a position describe one grid, in any order of axes."""
    orientation = matching_orientation(volume, reference)
    if orientation.shape != reference.shape:
        return False
    offsets = np.linalg.solve(reference.affine[:3, :3], corner_offsets(orientation.affine(volume), reference))
    return np.abs(offsets).max() <= _GRID_TOLERANCE_VOXELS


def match_grid(volume: Volume, reference: Volume, names: Names, *, trust_grid: str | None) -> Volume:
    """Return the volume with the axis order and the geometry of the reference. Refuse one on another grid.

    `trust_grid` is the hint on how to pair voxels by index: "" if that is not offered, None if it is already enabled.
    Even when it is enabled, two headers that describe the same grid determine the axis order.
    """
    require_same_shape(volume, reference, names)
    if not volume.placed and not reference.placed:
        volume = _align_unplaced(volume, reference, names, trust_grid)
    if can_resample(volume, reference) and same_grid(volume, reference):
        volume = matching_orientation(volume, reference).apply(volume)
    elif can_resample(volume, reference) and trust_grid is not None:
        orientation = matching_orientation(volume, reference)
        if reference.shape not in (orientation.shape, volume.shape):
            raise _shape_error(volume, reference, names)
        affine = orientation.affine(volume) if orientation.shape == reference.shape else volume.affine
        mm = np.linalg.norm(corner_offsets(affine, reference), axis=0).max()
        remedy = f", or, if only its header is wrong, pair the voxels by index: {trust_grid}" if trust_grid else ""
        raise InputError(f"{names[0]}: lies up to {mm:.3g} mm away from {names[1]}. Resample it to that grid{remedy}.")
    elif _squeeze_shape(volume.in_order(reference.order)) == _squeeze_shape(reference):  # as viewers pair them
        volume = volume.in_order(reference.order)
    elif _squeeze_shape(volume) != _squeeze_shape(reference):
        raise _shape_error(volume, reference, names)
    return replace(reference, voxels=volume.array.reshape(-1, *reference.shape))


def resample_to_grid(volume: Volume, reference: Volume, names: Names, *, labels: bool) -> Volume:
    """Return the volume resampled using both affines. Uncovered voxels get its minimum, or 0 for `labels`."""
    from scipy.ndimage import affine_transform  # SciPy is slow to import

    shape = reference.shape
    result = np.zeros((volume.channels, *shape), volume.array.dtype if labels else np.float32)
    if labels and not volume.array.any():  # an empty label's grid may lie anywhere
        return replace(reference, voxels=result)
    axes = [*range(len(shape)), 3]
    matrix = np.linalg.solve(volume.affine, reference.affine)[np.ix_(axes, axes)]
    corners = np.array(list(product(*((-0.5, n - 0.5) for n in shape), [1]))) @ matrix[:-1].T
    if (corners.max(0) <= -0.5).any() or (corners.min(0) >= np.array(volume.shape) - 0.5).any():
        raise InputError(f"{names[0]}: lies wholly outside {names[1]}, by their headers. Register it to that image.")
    covered = affine_transform(np.ones(volume.shape, np.uint8), matrix, 0, shape, order=0, mode="grid-constant")
    for target, channel in zip(result, volume.array, strict=True):
        source = channel.astype(result.dtype, copy=False)
        affine_transform(source, matrix, output=target, order=0 if labels else 1, mode="nearest")
        target[covered == 0] = 0 if labels else channel.min()
    if labels:
        foreground = np.argwhere(volume.array[0])
        to_reference = np.linalg.solve(reference.affine, volume.affine)[np.ix_(axes[:-1], axes)]
        positions = foreground[:: len(foreground) // 10**5 + 1] @ to_reference[:, :-1].T + to_reference[:, -1]
        check_fraction_outside(((positions < -0.75) | (positions > np.array(shape) - 0.25)).any(1).mean(), names)
    return replace(reference, voxels=result)


def check_fraction_outside(fraction: float, names: Names) -> None:
    """Warn if a fraction of a label's foreground lies outside its image, and refuse the label if over half does."""
    if fraction > 0.5:
        raise InputError(f"{names[0]}: lies mostly outside {names[1]}. Check that it was drawn on that image.")
    if fraction:
        log.warning("%s: %.2g%% of what it marks lies outside %s, and is left out.", names[0], 100 * fraction, names[1])


def _align_unplaced(volume: Volume, reference: Volume, names: Names, trust_grid: str | None) -> Volume:
    """Return a volume that has no position, rotated to match the reference. Refuse an ambiguous rotation."""
    remedy = f", or pair the voxels as they are stored: {trust_grid}" if trust_grid else ""
    header = get_header(volume)
    other = get_header(reference)
    distance = _measure_origin_distance(header, other)
    if distance > _ORIGIN_TOLERANCE_VOXELS and trust_grid is not None and volume.shape == reference.shape:
        cause = f"lies {distance:,.0f} voxels away from {names[1]}, by their translations or offsets"
        raise InputError(f"{names[0]}: {cause}. Save both on the same grid{remedy}.")
    is_ambiguous = any(each.orientation != 1 and each.viewers_ignore_orientation for each in (header, other))
    if header.orientation == other.orientation or not is_ambiguous:
        return volume
    stored = orient_volume(orient_volume(volume, invert_orientation(header.orientation)), other.orientation)
    if stored.shape != reference.shape:
        return volume
    if volume.shape != reference.shape or trust_grid is None:
        return stored
    upright_fit = _measure_fit(volume.array, reference.array)
    stored_fit = _measure_fit(stored.array, reference.array)
    if np.array_equal(volume.array, stored.array) or upright_fit > max(_MIN_FIT, _MIN_FIT_RATIO * stored_fit):
        return volume
    if stored_fit > max(_MIN_FIT, _MIN_FIT_RATIO * upright_fit):
        log.info("%s fits the rows of %s as they are stored, whatever the Orientation tag, and is paired so.", *names)
        return stored
    raise InputError(
        f"{names[0]}: has the Orientation tag {header.orientation}, and {names[1]} has {other.orientation}. "
        "Some viewers rotate a picture by that tag and others do not, so it is unclear how the two align. "
        f"Save both with the same tag{remedy}."
    )


def _measure_origin_distance(first: ImageHeader, second: ImageHeader) -> float:
    """Return the largest distance between the origins along an axis, in voxels. An all-zero origin is unknown."""
    if not all(any(scale.origin for scale in header.scales) for header in (first, second)):
        return 0
    pairs = zip(first.scales[::-1], second.scales[::-1], strict=False)
    distances = [abs(a.origin / a.size - b.origin / b.size) for a, b in pairs if a.is_stated and b.is_stated]
    return max(distances, default=0)


def _measure_fit(label: Array, image: Array) -> float:
    """Return the squared correlation of the label's foreground with the image's brightness."""
    step = label[0].size // 2**20 + 1
    foreground = (label != 0).any(0).ravel()[::step]
    brightness = image.reshape(len(image), -1)[:, ::step].mean(0)
    return np.corrcoef(foreground, brightness)[0, 1] ** 2 if foreground.std() and brightness.std() else 0


def _squeeze_shape(volume: Volume) -> list[int]:
    return [length for length in volume.shape if length > 1]


def _shape_error(volume: Volume, reference: Volume, names: Names) -> InputError:
    is_one_slice = volume.shape == reference.shape[1:] and not reference.placed
    remedy = NAME_AXES_REMEDY if is_one_slice else "Save both on the same grid."
    shapes = f"has shape {format_shape(volume.shape)}, but {names[1]} has {format_shape(reference.shape)}"
    return InputError(f"{names[0]}: {shapes}. {remedy}")
