"""Whether two files lie on one grid, whatever order each stores its voxels in."""

from dataclasses import replace

import numpy as np

from segwright.errors import InputError, by
from segwright.volumes.orientation import corner_offsets, towards
from segwright.volumes.volume import Volume

NAME_THE_AXES = "Save each stack as ImageJ TIFF or OME-TIFF, with its axes named: ZYX for slices, CYX for channels."
_TOLERANCE_VOXELS = 0.25


def require_same_shape(volume: Volume, like: Volume, names: tuple[object, object]) -> None:
    """The part of the check that needs the headers alone."""
    if sorted(n for n in volume.shape if n > 1) != sorted(n for n in like.shape if n > 1):
        raise _shape_error(volume, like, names)


def on_grid(volume: Volume, like: Volume, names: tuple[object, object], *, trust_grid: str | None) -> Volume:
    """`volume` with the axis order and geometry of `like`. `names` says what to call the two in a message.

    `trust_grid` is how the user can ask to pair voxels by index, or None if they have done so.
    """
    require_same_shape(volume, like, names)
    by_position = trust_grid is not None and volume.placed and like.placed and len(volume.shape) == len(like.shape)
    turned = towards(volume, like).apply(volume) if by_position else volume
    if by_position and like.shape in (turned.shape, volume.shape):
        volume = turned if turned.shape == like.shape else volume
        offsets = corner_offsets(volume, like)
        if np.abs(np.linalg.solve(like.affine[:3, :3], offsets)).max() > _TOLERANCE_VOXELS:
            raise InputError(
                f"{names[0]}: lies up to {np.linalg.norm(offsets, axis=0).max():.3g} mm away from {names[1]}. "
                f"Resample it to that grid, or, if only its header is wrong, pair the voxels by index: {trust_grid}."
            )
    if [n for n in volume.shape if n > 1] != [n for n in like.shape if n > 1]:
        raise _shape_error(volume, like, names)
    return replace(like, voxels=volume.array.reshape(-1, *like.shape))


def _shape_error(volume: Volume, like: Volume, names: tuple[object, object]) -> InputError:
    is_stack = volume.shape == like.shape[1:] and not like.placed
    remedy = NAME_THE_AXES if is_stack else "Save both on the same grid."
    return InputError(f"{names[0]}: has shape {by(volume.shape)}, but {names[1]} has {by(like.shape)}. {remedy}")
