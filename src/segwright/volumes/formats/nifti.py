"""NIfTI 1 and 2. The axes stay as stored (i, j, k); a fourth or fifth axis holds channels."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from segwright.errors import InputError, by
from segwright.volumes.box import Array, Shape
from segwright.volumes.volume import SIGNATURE, Volume

_MM_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}  # metres and micrometres; millimetres and "unknown" are 1
_RGB = np.dtype([(name, "u1") for name in "RGB"])


@dataclass(frozen=True)
class _Voxels:
    proxy: Any

    @property
    def shape(self) -> Shape:
        colours = len(self.proxy.dtype.names or "1")
        return (math.prod(self.proxy.shape[3:]) * colours, *map(int, self.proxy.shape[:3]))

    @property
    def dtype(self) -> np.dtype[Any]:
        if (self.proxy.slope, self.proxy.inter) != (1, 0):
            return np.dtype(np.float64)
        return np.dtype(np.uint8) if self.proxy.dtype.names else self.proxy.dtype

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        array = self.proxy[key[1:]]
        spatial = array.shape[: len(key) - 1]
        if array.dtype.names:
            array = structured_to_unstructured(array)
        return np.moveaxis(array.reshape(*spatial, -1), -1, 0)[key[0]]


def read(path: Path) -> Volume:
    image: Any = nib.load(path, mmap=False)
    header = image.header
    if sum(n > 1 for n in image.shape[3:]) > 1:
        raise InputError(f"has shape {by(image.shape)}: both time points and channels. Save one time point a file.")
    affine = image.affine.copy()
    affine[:3] *= mm_per_unit(header)
    placed = bool(header["sform_code"] or header["qform_code"])
    return Volume(_Voxels(image.dataobj), affine, placed=placed, header=header)


def write(volume: Volume, path: Path) -> None:
    array = volume.array[0]
    if volume.channels == 3:
        array = unstructured_to_structured(np.moveaxis(volume.array, 0, -1), _RGB)
    image: Any
    if isinstance(volume.header, nib.Nifti1Header):
        kind = nib.Nifti2Image if isinstance(volume.header, nib.Nifti2Header) else nib.Nifti1Image
        image = kind(array, None, volume.header, dtype=array.dtype)  # given no affine, both forms stay as they are
        image.header.extensions.clear()
        image.header.set_intent("none")
        image.header["cal_min"] = image.header["cal_max"] = 0
        if not np.allclose(image.header.get_best_affine()[:3] * mm_per_unit(image.header), volume.affine[:3]):
            image.header.set_xyzt_units("mm")  # a part of the original grid
            image.set_sform(volume.affine)
            image.set_qform(None, code=0)
    else:
        image = nib.Nifti1Image(array, volume.affine, dtype=array.dtype)
    image.header["descrip"] = SIGNATURE
    nib.save(image, path)


def writer(path: Path) -> str:
    image: Any = nib.load(path)
    return image.header["descrip"].item().decode("latin-1")


def mm_per_unit(header: Any) -> float:
    return _MM_BY_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0)
