"""Converting SimpleITK's and nibabel's images to volumes, on the grid that their files would be read with."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import InputError
from segwright.volumes.formats.guards import guard_voxels, wrap_errors
from segwright.volumes.orientation import channels_first, ras_affine
from segwright.volumes.volume import SimpleItkHeader, Volume

_KEYS_OF_PLACED_FILES = {"qform_code", "ITK_InputFilterName", "0020|0037"}


def bare_array_error(image: object) -> InputError:
    """Return the error for an image without geometry. Its advice must not lead to a rotated or mirrored scan."""
    return InputError(
        f"A bare {type(image).__name__} has no axis order, orientation or voxel size, which this model needs. Give a "
        "path, or the SimpleITK or nibabel image itself. "
        "For a scan's array from SimpleITK, make it an image again, with sitk.GetImageFromArray "
        "and CopyInformation; for one from nibabel, give segwright.Volume(array[None], image.affine). Only for a "
        "picture or a microscopy stack, with no orientation: segwright.Volume.from_spacing(array[None], (z, y, x))."
    )


def convert_image(image: object) -> Volume | None:
    """Return the volume of a SimpleITK or nibabel image, or None for anything else."""
    sitk = sys.modules.get("SimpleITK")  # if the image is of this library, the library is already imported
    nibabel = sys.modules.get("nibabel")
    name = Path(f"The {type(image).__name__}")
    with wrap_errors(name):
        if sitk and isinstance(image, sitk.Image):
            volume = _from_simpleitk(image, channels_first(sitk.GetArrayFromImage(image), image.GetSize()))
        elif nibabel and isinstance(image, nibabel.spatialimages.SpatialImage):
            from segwright.volumes.formats.nifti import from_nibabel

            volume = Volume.from_base(from_nibabel(image, name))
        else:
            return None
        return replace(volume, voxels=guard_voxels(name, volume.voxels))


def _from_simpleitk(image: Any, array: Any) -> Volume:
    if _is_placed(image):
        return Volume(array, ras_affine(image, image.GetSpacing()), header=SimpleItkHeader())
    keys = set(image.GetMetaDataKeys())
    if "0028|0010" in keys:  # DICOM's Rows
        has_size = "0028|0030" in keys or "0018|1164" in keys  # PixelSpacing or ImagerPixelSpacing
        affine = np.diag([*[*image.GetSpacing(), 1][:3], 1])
        return Volume(array, affine, unit="mm" if has_size else "voxel", placed=False, header=SimpleItkHeader())
    # The spacing that ITK reads from a 2D file is a print resolution. Only the user can have set a z spacing.
    has_size = image.GetDimension() > 2 and image.GetSpacing()[2] != 1
    spacing = image.GetSpacing()[:3][::-1] if has_size else None
    return Volume.from_spacing(array.transpose(0, *range(array.ndim - 1, 0, -1)), spacing)


def _is_placed(image: Any) -> bool:
    """Return whether the image has a real position. ITK puts a PNG or JPEG in LPS, which rotates it by 180 degrees."""
    dims = image.GetDimension()
    keys = set(image.GetMetaDataKeys())
    if any(image.GetOrigin()) or not np.allclose(image.GetDirection(), np.eye(dims).ravel()):
        return True
    if "ITK_original_spacing" in keys:  # it was read from a file
        return not keys.isdisjoint(_KEYS_OF_PLACED_FILES)
    return dims > 2 or not np.allclose(image.GetSpacing(), 1)
