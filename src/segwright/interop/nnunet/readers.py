"""The order of axes and the voxel size that each of nnU-Net's readers would give its network."""

import re
from pathlib import Path

import numpy as np

from segwright.errors import InputError
from segwright.interop.nnunet.plans import Configuration, blame_file
from segwright.preprocessing.inverse import Grids, require_dims
from segwright.storage.text import read_json
from segwright.volumes.formats.names import stem
from segwright.volumes.formats.nifti import mm_per_unit
from segwright.volumes.orientation import Orientation, canonical_orientation
from segwright.volumes.volume import Volume


def compute_grids(image: Volume, name: object, configuration: Configuration) -> Grids:
    """Return the orientation and the voxel sizes with which nnU-Net would read and resample the image."""
    reader = configuration.reader
    target = configuration.spacing
    dims = len(image.shape)
    sidecar = _find_sidecar(name) if reader == "Tiff3DIO" else None
    if dims == 2 or reader == "NaturalImage2DIO":
        require_dims(image, len(target), name)
    if reader.endswith("WithReorient"):
        read = canonical_orientation(image, dims)
    else:  # NIfTI's axes run from the fastest, and nnU-Net's from the slowest
        axes = range(dims)
        read = Orientation(image.shape, tuple(reversed(axes) if image.order == "ijk" else axes), ())
    order = tuple(read.order[axis] for axis in configuration.transpose) if dims == 3 else read.order

    if reader == "NaturalImage2DIO":
        spacing = (1.0,) * dims
    elif sidecar:
        sizes = read_json(sidecar)
        with blame_file(sidecar):
            spacing = tuple(float(sizes["spacing"][axis]) for axis in configuration.transpose)
            if dims != 3 or not all(0 < size < np.inf for size in spacing):
                raise InputError("its spacing must be three sizes above 0, for a volume.")
    elif states_spacing(image, name, reader):
        spacing = tuple((header_spacing(image, reader) or image.spacing)[axis] for axis in order)
    else:
        spacing = (1.0,) * dims if reader == "Tiff3DIO" else (max(target), *target)[-dims:]
    # A 2D model leaves the slices of a volume where they are.
    return Grids(Orientation(image.shape, order, read.flipped), spacing, (*spacing[: dims - len(target)], *target))


def states_spacing(image: Volume, name: object, reader: str) -> bool:
    """Return whether the reader finds a voxel size. The TIFF reader looks only beside a file, never in it."""
    if reader == "Tiff3DIO" and isinstance(name, Path):
        return _find_sidecar(name) is not None
    return image.unit == "mm" or reader == "NaturalImage2DIO"


def header_spacing(image: Volume, reader: str) -> tuple[float, ...]:
    """Return a NIfTI header's own voxel size, which the readers prefer to the affine's. Nibabel's ignore its unit."""
    if not hasattr(image.header, "get_zooms"):
        return ()
    scale = 1.0 if reader.startswith("Nibabel") else mm_per_unit(image.header)
    return tuple(float(size) * scale for size in image.header.get_zooms()[: len(image.shape)])


def _find_sidecar(name: object) -> Path | None:
    if not isinstance(name, Path):
        return None
    path = name.with_name(re.sub(r"_\d{4}$", "", stem(name)) + ".json")
    return path if path.is_file() else None
