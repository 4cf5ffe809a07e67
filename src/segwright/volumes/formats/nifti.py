"""NIfTI 1 and 2, and Analyze. The axes stay as stored (i, j, k); a fourth or fifth axis holds channels."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from segwright.errors import InputError, by
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.guards import require_stored
from segwright.volumes.volume import Volume

ORDER = "ijk"
_MM_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}  # metres and micrometres; millimetres and "unknown" are 1
_NIFTI_1 = (nib.Nifti1Image, nib.Nifti1Pair)
_RGB = np.dtype([(name, "u1") for name in "RGB"])
log = logging.getLogger(__name__)
nib.imageglobals.logger.addFilter(lambda record: "pixdim" not in record.getMessage())  # it would repeat for each case


@dataclass(frozen=True)
class _Voxels:
    proxy: Any
    file: Path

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
        require_stored(self.proxy.shape, self.proxy.dtype, self.file, deflated=self.file.suffix.lower() == ".gz")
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
    if image.shape[3:] and max(image.shape[3:]) == 1:
        log.info("%s has a fourth axis of length 1, which is dropped.", path)
    if "sform_code" not in header:  # nibabel drops the sign of Analyze's voxel sizes, by which some viewers flip
        header.stored_sizes = _unchecked_header(image)["pixdim"]
    header.in_colour = bool(header.get_data_dtype().names)
    affine = image.affine.copy()
    affine[:3] *= mm_per_unit(header)
    placed = "sform_code" in header and bool(header["sform_code"] or header["qform_code"])
    voxels = _Voxels(image.dataobj, Path(image.file_map["image"].filename))
    return Volume(voxels, affine, placed=placed, header=header)


def write(volume: Volume, path: Path, signature: str) -> None:
    array, header, is_pair = volume.array[0], volume.header, ".nii" not in path.name.lower()[-7:]
    if volume.channels > 1:
        array = np.moveaxis(volume.array.reshape(volume.channels, *(*volume.shape, 1)[:3]), 0, -1)
    if volume.looks_like_colours:
        array = unstructured_to_structured(np.moveaxis(volume.array, 0, -1), _RGB)
    image: Any
    if isinstance(header, nib.Nifti1Header):
        kinds = (nib.Nifti2Image, nib.Nifti2Pair) if isinstance(header, nib.Nifti2Header) else _NIFTI_1
        image = kinds[is_pair](array, None, header, dtype=array.dtype)  # given no affine, both forms stay as they are
        image.header.extensions.clear()
        image.header.set_intent("none")
        if not np.allclose(image.header.get_best_affine()[:3] * mm_per_unit(image.header), volume.affine[:3]):
            image.header.set_xyzt_units("mm")  # a part of the original grid
            image.set_sform(volume.affine)
            image.set_qform(None, code=0)
    elif isinstance(header, nib.AnalyzeHeader) and is_pair:
        array = (
            array if array.dtype in (np.uint8, np.int16, np.float32, _RGB) else array.astype(np.int32)
        )  # Analyze has no others
        image = nib.Spm2AnalyzeImage(array, volume.affine, header, dtype=array.dtype)
    else:
        image = _NIFTI_1[is_pair](array, volume.affine, dtype=array.dtype)
        image.header.set_xyzt_units("mm" if volume.unit == "mm" else None)
    image.header["cal_min"] = image.header["cal_max"] = 0
    image.header["descrip"] = signature
    image.to_filename(path)
    if isinstance(image, nib.Spm2AnalyzeImage) and hasattr(header, "stored_sizes"):
        stored = _unchecked_header(image)
        stored["pixdim"] = np.copysign(stored["pixdim"], header.stored_sizes)
        with image.file_map["header"].get_prepare_fileobj("wb") as file:
            stored.write_to(file)


def companions(path: Path) -> list[Path]:
    image: Any = nib.load(path)
    return [file for part in image.file_map.values() if (file := Path(part.filename)) != path and file.is_file()]


def writer(path: Path) -> str:
    image: Any = nib.load(path)
    return image.header["descrip"].item().decode("latin-1")


def mm_per_unit(header: Any) -> float:
    return _MM_BY_UNIT_CODE.get(int(header["xyzt_units"]) % 8, 1.0) if "xyzt_units" in header else 1.0


def _unchecked_header(image: Any) -> Any:
    with image.file_map["header"].get_prepare_fileobj("rb") as file:
        return nib.Spm2AnalyzeHeader.from_fileobj(file, check=False)
