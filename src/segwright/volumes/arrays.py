"""Turn arrays and other libraries' images into volumes."""

import sys
from typing import Any

import numpy as np

from segwright.errors import InputError, format_shape
from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Array, Shape
from segwright.volumes.foreign import convert_image
from segwright.volumes.volume import SimpleItkHeader, Volume

_COLOUR_CHANNELS = (3, 4)


def is_array(image: object) -> bool:
    """Return whether the image is a bare array: NumPy's, a tensor, or any other that NumPy can convert."""
    return hasattr(image, "__array__") and hasattr(image, "shape") and not isinstance(image, BaseVolume)


def is_image(image: object) -> bool:
    """Return whether the object is an image in memory: an array, a volume, or a SimpleITK or nibabel image."""
    return is_array(image) or isinstance(image, BaseVolume) or hasattr(image, "dataobj") or _is_simpleitk(image)


def to_volume(image: Any, name: str) -> Volume:
    """Return an image in memory as a volume. An array has no channel axis, and its axes are ([z,] y, x)."""
    if is_array(image):
        array = _to_numpy(image, name)
        if array.ndim not in (2, 3):
            raise InputError(f"{name} has shape {format_shape(array.shape)}. Give an array of 2 or 3 axes.")
        return Volume.from_spacing(array[None])
    volume = convert_image(image) or image
    if not isinstance(volume, Volume):
        remedy = "Give a path, an array, a Volume, or a SimpleITK or nibabel image."
        raise InputError(f"{name} is a {type(image).__name__}. {remedy}")
    return volume


def array_to_volume(image: Any, name: str, dims: int, channels: int) -> Volume:
    """Return an array of `dims` spatial axes as a volume. A further axis, first or last, holds the channels."""
    array = _to_numpy(image, name)
    counts = (channels, *_COLOUR_CHANNELS) if dims == 2 and channels in (1, 3) else (channels,)
    if array.ndim == dims:
        return Volume.from_spacing(array[None])
    for count in counts if array.ndim == dims + 1 else ():
        if count in (array.shape[0], array.shape[-1]):
            return Volume.from_spacing(array if array.shape[0] == count else np.moveaxis(array, -1, 0))
    remedy = f"The model takes {dims}D images of {channels} channel(s), with those on the first or the last axis."
    raise InputError(f"{name} has shape {format_shape(array.shape)}. {remedy}")


def pair_volumes(first: Any, second: Any, name: str) -> tuple[Volume, Volume]:
    """Return two images of one case as volumes. An array takes the grid of the other, and may add a channel axis."""
    if not is_array(first) and not is_array(second):
        return to_volume(first, name), to_volume(second, name)
    if is_array(second) and (not is_array(first) or len(first.shape) < len(second.shape)):
        return pair_volumes(second, first, name)[::-1]
    grid = to_volume(second, name)
    is_reversed = isinstance(grid.header, SimpleItkHeader)
    array = _put_channels_first(_to_numpy(first, name), grid.shape[::-1] if is_reversed else grid.shape, name)
    array = np.moveaxis(array.T, -1, 0) if is_reversed else array
    return Volume(array, grid.affine, unit=grid.unit, placed=grid.placed, order=grid.order), grid


def _put_channels_first(array: Array, shape: Shape, name: str) -> Array:
    if array.shape == shape:
        return array[None]
    if array.shape[1:] == shape:
        return array
    if array.shape[:-1] == shape:
        return np.moveaxis(array, -1, 0)
    raise InputError(f"{name} has the shapes {format_shape(array.shape)} and {format_shape(shape)}. Give one grid.")


def _to_numpy(image: Any, name: str) -> Array:
    array = np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)
    if array.dtype.kind not in "buif" or not array.size:
        raise InputError(f"{name} holds {array.size} values of {array.dtype}. Give an array of real numbers.")
    return (
        array.view(np.uint8)
        if array.dtype == bool
        else array.astype(np.float32)
        if array.dtype == np.float16
        else array
    )


def _is_simpleitk(image: object) -> bool:
    sitk = sys.modules.get("SimpleITK")
    return sitk is not None and isinstance(image, sitk.Image)
