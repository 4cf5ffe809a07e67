"""Choosing an array in HDF5, N5 or Zarr, and reading its attributes as Fiji, CREMI, N5 tools and netCDF write them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.volumes.formats.axes import ChannelsFirst
from segwright.volumes.formats.header import ImageHeader, Scale

_IMAGE_NAMES = ("raw", "image", "images", "img", "volume", "data", "main")
_LABEL_NAMES = ("label", "labels", "mask", "masks", "seg", "segmentation", "gt")
_SPACING_NAMES = ("resolution", "voxel_size")


def choose_array(names: Collection[str], file: str, *, label: bool) -> str:
    """Return the name of a file's only array, or of the only array that is named like an image (or like a label)."""
    if not names:
        raise InputError("holds no array with 2 to 5 axes. Export the image again.")
    if len(names) == 1:
        return min(names)
    labels = [name for name in names if set(name.lower().split("/")) & set(_LABEL_NAMES)]
    images = [name for name in names if name.lower().split("/")[-1] in _IMAGE_NAMES and name not in labels]
    candidates = labels if label else images
    if len(candidates) != 1:
        listed = format_list(sorted(names), 10)
        raise InputError(f"holds the arrays {listed}. Name one in the path, as in {file}/{min(names)}.")
    return candidates[0]


def read_scales(attributes: Mapping[str, Any], voxels: ChannelsFirst, name: object) -> tuple[Scale, ...]:
    """Return the scales along (z,) y and x. List attributes follow the stored axis order."""
    dims = len(voxels.spatial)
    microns = parse_numbers(attributes.get("element_size_um"))[-dims:]
    if len(microns) == dims:
        return tuple(Scale(size, "um") for size in microns)
    for key in _SPACING_NAMES:
        sizes = _select_spatial(parse_numbers(attributes.get(key)), voxels)
        if sizes:
            units = parse_texts(attributes.get("units", attributes.get("unit")))
            units = units * dims if len(units) == 1 else _select_spatial(units, voxels) or [""] * dims
            origins = _select_spatial(parse_numbers(attributes.get("offset")), voxels) or [0.0] * dims
            return tuple(map(Scale, sizes, units, origins))
    for key in (*_SPACING_NAMES, "spacing", "voxel_spacing", "pixel_spacing", "pixel_size"):
        if key in attributes:
            log.info("%s has an attribute %s, whose axes are not clear. If it matters, --set spacing=Z,Y,X.", name, key)
    return ()


def complete_header(header: ImageHeader, voxels: ChannelsFirst, attributes: Mapping[str, Any]) -> ImageHeader:
    """Return the header with what its planes and channels are, and netCDF's `scale_factor` and `add_offset`."""
    names = header.channel_names or tuple(parse_texts(attributes.get("channel_names")))
    header = replace(header, plane_kind=voxels.plane_kind, frames=voxels.frames, channel_names=names)
    offset = parse_numbers(attributes.get("add_offset")) or [0.0]
    factor = parse_numbers(attributes.get("scale_factor")) or [1.0]
    if "add_offset" in attributes and len(offset) == len(factor) == 1:  # alone, scale_factor may be a pyramid's
        return replace(header, encoding="calibrated", coefficients=(*offset, *factor))
    return header


def parse_numbers(value: object) -> list[float]:
    """Return an attribute's numbers, or an empty list if the attribute is not numeric."""
    array = np.ravel(np.asarray(value, object))
    return [float(item) for item in array] if all(isinstance(item, int | float | np.number) for item in array) else []


def parse_texts(value: object) -> list[str]:
    """Return an attribute's strings, which HDF5 may return as bytes."""
    items = [item for item in np.ravel(np.asarray(value, object)) if isinstance(item, bytes | str)]
    return [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]


def _select_spatial(values: list[Any], voxels: ChannelsFirst) -> list[Any]:
    """Return the values along (z,) y and x, given one value per stored axis or per non-channel axis."""
    every = list(range(len(voxels.axes)))
    for axes in (every, [i for i in every if voxels.axes[i] in "ZYX"], sorted(voxels.spatial)):
        if len(values) == len(axes) and set(voxels.spatial) <= set(axes):
            return [values[axes.index(axis)] for axis in voxels.spatial]
    return []
