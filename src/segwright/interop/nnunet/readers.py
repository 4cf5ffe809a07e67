"""The order of axes and the voxel size that each of nnU-Net's readers would give its network."""

import re
from pathlib import Path

import numpy as np

from segwright.errors import InputError
from segwright.interop.nnunet.plans import Configuration, blaming
from segwright.preprocessing.inverse import Grids, require_dims
from segwright.storage.text import read_json
from segwright.volumes.formats.names import stem
from segwright.volumes.formats.nifti_grid import mm_per_unit
from segwright.volumes.orientation import Orientation, canonical
from segwright.volumes.volume import Volume


def grids_for(image: Volume, name: object, configuration: Configuration) -> Grids:
    reader, dims, target = configuration.reader, len(image.shape), configuration.spacing
    stated = header_sizes(image, reader)
    if dims == 2 or reader == "NaturalImage2DIO":
        require_dims(image, len(target), name)
    if reader.endswith("WithReorient"):
        read = canonical(image, dims)
    else:  # NIfTI's axes run from the fastest, and nnU-Net's from the slowest
        axes = range(dims)
        read = Orientation(image.shape, tuple(reversed(axes) if image.order == "ijk" else axes), ())
    order = tuple(read.order[axis] for axis in configuration.transpose) if dims == 3 else read.order

    if reader == "NaturalImage2DIO":
        spacing = (1.0,) * dims
    elif reader == "Tiff3DIO" and (beside := _sidecar(name)):
        sizes = read_json(beside)
        with blaming(beside):
            spacing = tuple(float(sizes["spacing"][axis]) for axis in configuration.transpose)
            if dims != 3 or not all(0 < size < np.inf for size in spacing):
                raise InputError("its spacing must be three sizes above 0, for a volume.")
    elif states_spacing(image, name, reader):
        spacing = tuple((stated or image.spacing)[axis] for axis in order)
    else:
        spacing = (1.0,) * dims if reader == "Tiff3DIO" else (max(target), *target)[-dims:]
    # A 2D model leaves the slices of a volume where they are.
    return Grids(Orientation(image.shape, order, read.flipped), spacing, (*spacing[: dims - len(target)], *target))


def states_spacing(image: Volume, name: object, reader: str) -> bool:
    """Whether the reader has a voxel size to go by. The TIFF reader looks only beside a file, never in it."""
    if reader == "Tiff3DIO" and isinstance(name, Path):
        return _sidecar(name) is not None
    return image.unit == "mm" or reader == "NaturalImage2DIO"


def header_sizes(image: Volume, reader: str) -> tuple[float, ...]:
    """A NIfTI header's own voxel size, which the readers take over its affine's. Nibabel's do not look at the unit."""
    if not hasattr(image.header, "get_zooms"):
        return ()
    scale = 1.0 if reader.startswith("Nibabel") else mm_per_unit(image.header)
    return tuple(float(size) * scale for size in image.header.get_zooms()[: len(image.shape)])


def _sidecar(name: object) -> Path | None:
    if not isinstance(name, Path):
        return None
    path = name.with_name(re.sub(r"_\d{4}$", "", stem(name)) + ".json")
    return path if path.is_file() else None
