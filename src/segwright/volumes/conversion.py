"""Turn volumes into nibabel's and SimpleITK's images."""

from typing import Any

import numpy as np

from segwright.volumes.base import BaseVolume
from segwright.volumes.orientation import LPS_TO_RAS


def to_nibabel(volume: BaseVolume) -> Any:
    """Return a NIfTI image on the volume's grid. Several channels become its fourth axis."""
    import nibabel

    volume = volume.in_order("ijk")
    array = np.moveaxis(volume.array.reshape(volume.channels, *(*volume.shape, 1)[:3]), 0, -1)
    array = array if volume.channels > 1 else volume.array[0]
    image = nibabel.Nifti1Image(array, volume.affine, dtype=array.dtype)
    image.header.set_xyzt_units("mm" if volume.unit == "mm" else None)
    return image


def to_simpleitk(volume: BaseVolume) -> Any:
    """Return a SimpleITK image on the volume's grid. Several channels become the components of its pixels."""
    import SimpleITK

    volume = volume.in_order("ijk")
    dims = len(volume.shape)
    array = volume.array.T if volume.channels > 1 else volume.array[0].T
    image = SimpleITK.GetImageFromArray(np.ascontiguousarray(array), isVector=volume.channels > 1)
    image.SetSpacing(volume.spacing)
    if volume.placed:
        affine = LPS_TO_RAS @ volume.affine
        image.SetOrigin(affine[:dims, 3].tolist())
        image.SetDirection((affine[:dims, :dims] / volume.spacing).ravel().tolist())
    return image
