"""Whether two files lie on one grid, whatever order each stores its voxels in, and resampling where they do not."""

import logging
from dataclasses import replace
from itertools import product

import numpy as np

from segwright.data.overlay import laid_on
from segwright.errors import InputError, format_shape
from segwright.volumes.box import Array
from segwright.volumes.orientation import corner_offsets, towards
from segwright.volumes.volume import Volume

NAME_THE_AXES = "Save each stack as ImageJ TIFF or OME-TIFF, with its axes named: ZYX for slices, CYX for channels."
_TOLERANCE_VOXELS = 0.25
_MOST_LOST = 0.5
log = logging.getLogger(__name__)


def require_same_shape(volume: Volume, like: Volume, names: tuple[object, object]) -> None:
    """The part of the check that needs the headers alone."""
    if sorted(n for n in volume.shape if n > 1) != sorted(n for n in like.shape if n > 1):
        raise _shape_error(volume, like, names)


def can_resample(volume: Volume, like: Volume) -> bool:
    return volume.placed and like.placed and len(volume.shape) == len(like.shape)


def is_cropped_to_content(label: Volume) -> bool:
    """3D Slicer may save a segmentation on a grid of its own, often only the box round what was drawn."""
    return getattr(label.header, "is_segmentation", False)


def same_grid(volume: Volume, like: Volume) -> bool:
    """By their headers, for two volumes that are placed."""
    orientation = towards(volume, like)
    return orientation.shape == like.shape and _voxels_apart(orientation.affine(volume), like) <= _TOLERANCE_VOXELS


def match_grid(volume: Volume, like: Volume, names: tuple[object, object], *, trust_grid: str | None) -> Volume:
    """`volume` with the axis order and geometry of `like`. `names` says what to call the two in a message.

    `trust_grid` is how the user can ask to pair voxels by index (empty if they cannot), or None if they have done so.
    Even then, two headers that describe one grid are believed.
    """
    require_same_shape(volume, like, names)
    volume = laid_on(volume, like, names, trust_grid)
    array = volume.array
    if can_resample(volume, like) and (trust_grid is not None or same_grid(volume, like)):
        orientation = towards(volume, like)
        if not same_grid(volume, like):
            if like.shape not in (orientation.shape, volume.shape):
                raise _shape_error(volume, like, names)
            affine = orientation.affine(volume) if orientation.shape == like.shape else volume.affine
            raise InputError(
                f"{names[0]}: lies up to {np.linalg.norm(corner_offsets(affine, like), axis=0).max():.3g} mm away from "
                f"{names[1]}. Resample it to that grid"
                + f", or, if only its header is wrong, pair the voxels by index: {trust_grid}" * bool(trust_grid)
                + "."
            )
        array = orientation.apply(volume).array
    elif _long_axes(stored := volume.in_order(like.order)) == _long_axes(like):  # as viewers pair them
        array = stored.array
    elif _long_axes(volume) != _long_axes(like):
        raise _shape_error(volume, like, names)
    return replace(like, voxels=array.reshape(-1, *like.shape))


def resampled(volume: Volume, like: Volume, names: tuple[object, object], *, labels: bool) -> Volume:
    """`volume` on the grid of `like`, by their affines. What it does not cover is its lowest value, or 0 for labels."""
    from scipy.ndimage import affine_transform  # SciPy is slow to import

    if labels and not volume.array.any():  # nothing was drawn, so its grid may lie anywhere
        return replace(like, voxels=np.zeros((volume.channels, *like.shape), volume.array.dtype))
    axes = [*range(len(like.shape)), 3]
    matrix = np.linalg.solve(volume.affine, like.affine)[np.ix_(axes, axes)]
    corners = np.array(list(product(*((-0.5, n - 0.5) for n in like.shape), [1]))) @ matrix[:-1].T
    if (corners.max(0) <= -0.5).any() or (corners.min(0) >= np.array(volume.shape) - 0.5).any():
        raise InputError(f"{names[0]}: lies wholly outside {names[1]}, by their headers. Register it to that image.")
    covered = affine_transform(np.ones(volume.shape, np.uint8), matrix, 0, like.shape, order=0, mode="grid-constant")
    result = np.empty((volume.channels, *like.shape), volume.array.dtype if labels else np.float32)
    for target, channel in zip(result, volume.array, strict=True):
        source = channel if labels else channel.astype(np.float32, copy=False)
        affine_transform(source, matrix, output=target, order=0 if labels else 1, mode="nearest")
        target[covered == 0] = 0 if labels else channel.min()
    if labels:
        report_loss(_share_outside(volume, like), names)
    return replace(like, voxels=result)


def report_loss(lost: float, names: tuple[object, object]) -> None:
    """Warns of the share of a label's marks that lie outside its image, and refuses the label if most do."""
    if lost > _MOST_LOST:
        raise InputError(f"{names[0]}: lies mostly outside {names[1]}. Check that it was drawn on that image.")
    if lost:
        log.warning("%s: %.2g%% of what it marks lies outside %s, and is left out.", names[0], 100 * lost, names[1])


def _share_outside(label: Volume, like: Volume) -> float:
    marked = np.argwhere(label.array[0])
    matrix, dims = np.linalg.solve(like.affine, label.affine), len(like.shape)
    places = marked[:: len(marked) // 10**5 + 1] @ matrix[:dims, :dims].T + matrix[:dims, 3]
    return float(((places < -0.75) | (places > np.array(like.shape) - 0.25)).any(1).mean()) if len(marked) else 0.0


def _voxels_apart(affine: Array, like: Volume) -> float:
    return np.abs(np.linalg.solve(like.affine[:3, :3], corner_offsets(affine, like))).max()


def _long_axes(volume: Volume) -> list[int]:
    return [n for n in volume.shape if n > 1]


def _shape_error(volume: Volume, like: Volume, names: tuple[object, object]) -> InputError:
    is_stack = volume.shape == like.shape[1:] and not like.placed
    remedy = NAME_THE_AXES if is_stack else "Save both on the same grid."
    return InputError(
        f"{names[0]}: has shape {format_shape(volume.shape)}, but {names[1]} has {format_shape(like.shape)}. {remedy}"
    )
