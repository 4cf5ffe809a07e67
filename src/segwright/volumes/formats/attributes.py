"""The attributes by which HDF5, N5 and plain Zarr arrays state their voxel size, channels and calibration.

These formats define none, so the conventions are those of Fiji, CREMI, the N5 tools and netCDF.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from segwright.volumes.formats.axes import Arranged
from segwright.volumes.formats.header import ImageHeader
from segwright.volumes.formats.scales import Scale

_SIZE_NAMES = ("resolution", "voxel_size")
_NAMES_OF_OPEN_ORDER = ("spacing", "voxel_spacing", "pixel_spacing", "pixel_size")
Header = TypeVar("Header", bound=ImageHeader)
log = logging.getLogger(__name__)


def stated_scales(attributes: Mapping[str, Any], voxels: Arranged, name: object) -> tuple[Scale, ...]:
    """Return the scales along (z,) y and x. Lists among the attributes run as the stored axes do."""
    dims = len(voxels.spatial)
    microns = numbers(attributes.get("element_size_um"))[-dims:]
    if len(microns) == dims:
        return tuple(Scale(size, "um") for size in microns)
    for key in _SIZE_NAMES:
        sizes = _on_spatial_axes(numbers(attributes.get(key)), voxels)
        if sizes:
            units = texts(attributes.get("units", attributes.get("unit")))
            units = units * dims if len(units) == 1 else _on_spatial_axes(units, voxels) or [""] * dims
            origins = _on_spatial_axes(numbers(attributes.get("offset")), voxels) or [0.0] * dims
            return tuple(map(Scale, sizes, units, origins))
    for key in (*_SIZE_NAMES, *_NAMES_OF_OPEN_ORDER):
        if key in attributes:
            log.info("%s has an attribute %s, whose axes are not clear. If it matters, --set spacing=Z,Y,X.", name, key)
    return ()


def with_values_and_channels(header: Header, attributes: Mapping[str, Any]) -> Header:
    """Return the header with `channel_names`, and with netCDF's `scale_factor` and `add_offset`."""
    header = replace(header, channel_names=tuple(texts(attributes.get("channel_names"))))
    offset = numbers(attributes.get("add_offset")) or [0.0]
    factor = numbers(attributes.get("scale_factor")) or [1.0]
    if "add_offset" in attributes and len(offset) == len(factor) == 1:  # alone, scale_factor may be a pyramid's
        return replace(header, encoding="calibrated", coefficients=(*offset, *factor))
    return header


def numbers(value: object) -> list[float]:
    """Return an attribute's numbers, or none if it holds something else."""
    array = np.ravel(np.asarray(value, object))
    return [float(item) for item in array] if all(isinstance(item, int | float | np.number) for item in array) else []


def texts(value: object) -> list[str]:
    """Return an attribute's strings, which HDF5 may give as bytes."""
    items = np.ravel(np.asarray(value, object))
    return [
        item.decode(errors="replace") if isinstance(item, bytes) else item
        for item in items
        if isinstance(item, bytes | str)
    ]


def _on_spatial_axes(values: list[Any], voxels: Arranged) -> list[Any]:
    """Return those along (z,) y and x, from one for each stored axis, or for each that is no channel."""
    every = list(range(len(voxels.axes)))
    for axes in (every, [i for i in every if voxels.axes[i] in "ZYX"], sorted(voxels.spatial)):
        if len(values) == len(axes) and set(voxels.spatial) <= set(axes):
            return [values[axes.index(axis)] for axis in voxels.spatial]
    return []
