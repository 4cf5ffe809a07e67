"""DICOM files and series, with axes (column, row, slice). SimpleITK decodes and rescales each file.

The grid comes from the slices' own positions, since ITK's series reader drops the shear of a tilted gantry.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
import SimpleITK as sitk

from segwright.errors import InputError, some
from segwright.volumes.box import Array, Shape
from segwright.volumes.formats.guards import blaming
from segwright.volumes.formats.itk import LPS_TO_RAS, dtype_of, lps_affine, opened, tag
from segwright.volumes.formats.names import format_name, image_files, innermost
from segwright.volumes.volume import DecodedOnce, Volume

_POSITION, _ORIENTATION, _PIXEL_SPACING, _IMAGER_SPACING = "0020|0032", "0020|0037", "0028|0030", "0018|1164"
_THICKNESS, _SERIES, _DESCRIPTION, _INSTANCE = "0018|0050", "0020|000e", "0008|103e", "0020|0013"
_BITS = "0028|0100"
_STORAGE = b"1.2.840.10008.5.1.4.1.1."
_NO_IMAGES = {
    b"481.3": "is an RTSTRUCT, which holds contours. Turn them into one mask for each organ, with dcmrtstruct2nii or "
    "plastimatch convert, or import it in 3D Slicer and save a .seg.nrrd.",
    b"66.4": "is a DICOM-SEG. Turn it into a mask with dcmqi's segimage2itkimage, or import it in 3D Slicer and save "
    "a .seg.nrrd.",
    # Plans, reports, presentation states, raw data and registrations, value maps, documents and waveforms
    **dict.fromkeys(
        [b"481.5", b"88.", b"11.", b"66", b"67", b"104.", b"9."],
        "is a DICOM object that holds no image. Give the folder of the series.",
    ),
}
_META_BYTES = 360  # the preamble, and the first fields, which name the kind of object and its encoding
_BIG_ENDIAN, _RUN_LENGTH = b"1.2.840.10008.1.2.2", b"1.2.840.10008.1.2.5"
_TOLERANCE_SLICES = 0.25
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _File:
    path: Path
    shape: Shape
    """(Colours, columns, rows, frames)."""
    dtype: np.dtype[Any]
    affine: Array
    """In LPS."""
    placed: bool
    has_size: bool
    series: str
    description: str
    number: float


def read(path: Path) -> Volume:
    files = _in_order(_one_series(innermost(path))) if path.is_dir() else [_header(path)]
    first, affine = files[0], files[0].affine.copy()
    if len(files) > 1 and first.placed:
        affine[:3, 2] = _even_step(files)
    dtype = np.result_type(*(file.dtype for file in files))
    dtype = np.dtype(np.float32) if dtype.kind == "f" else dtype
    shape = (*first.shape[:3], first.shape[3] * len(files))

    def decode() -> Array:
        array = np.empty(shape[::-1], dtype)
        for target, file in zip(np.split(array, len(files)), files, strict=True):
            with blaming(file.path):
                target[:] = sitk.GetArrayFromImage(opened(file.path, "GDCMImageIO").Execute()).reshape(target.shape)
        return array.T

    affine = LPS_TO_RAS @ affine if first.placed else affine
    unit: Any = "mm" if first.has_size else "voxel"
    return Volume(DecodedOnce(shape, dtype, decode), affine, unit=unit, placed=first.placed)


def patient_id(path: Path) -> str | None:
    """The PatientID of a DICOM file, or of the first file of a series. None if it has none, or is no DICOM."""
    if format_name(path) != "dicom":
        return None
    if path.is_dir():
        path = next(file for file in image_files(innermost(path)) if format_name(file) == "dicom")
    with blaming(path):
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=["PatientID"])
        return str(header.get("PatientID") or "").strip() or None


def holds_no_image(path: Path) -> str | None:
    """Why not, and what to do."""
    start = _start(path)
    return next((cause for kind, cause in _NO_IMAGES.items() if _STORAGE + kind in start), None)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_META_BYTES)


def _header(path: Path) -> _File:
    status = path.stat()
    return _parsed(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(2**15)
def _parsed(path: Path, version: object) -> _File:
    """Kept, since a command opens a series several times. `version` changes with the file."""
    with blaming(path):
        if cause := holds_no_image(path):
            raise InputError(cause)
        reader, start = opened(path, "GDCMImageIO"), _start(path)
        size, colours = dtype_of(reader).itemsize, reader.GetNumberOfComponents()
        is_deep = tag(reader, _BITS) == "32"
        if (_BIG_ENDIAN in start and is_deep) or (_RUN_LENGTH in start and colours > 1 and size > 1):
            raise InputError("has a rare encoding that ITK decodes wrongly. Rewrite it with DCMTK: dcmdrle +te.")

        def numbers(key: str) -> list[float]:
            return [float(part.replace(",", ".")) for part in tag(reader, key).split("\\") if part.strip()]

        affine, frames = lps_affine(reader), reader.GetSize()[2]
        sizes, cosines = numbers(_PIXEL_SPACING) or numbers(_IMAGER_SPACING), numbers(_ORIENTATION)
        position = numbers(_POSITION)
        placed, has_size = len(cosines) == 6 and len(position) == 3, len(sizes) == 2 and min(sizes) > 0
        if frames > 1:  # its geometry may lie in nested fields, which ITK reads
            placed = placed or bool(affine[:3, 3].any() or (affine != np.diag(np.diag(affine))).any())
            has_size = has_size or placed or not np.allclose(reader.GetSpacing(), 1)
        else:
            across, down = np.reshape(cosines, (2, 3)) if placed else np.eye(3)[:2]
            height, width = sizes if has_size else (1, 1)
            depth = abs(sum(numbers(_THICKNESS))) or width
            steps = [across * width, down * height, np.cross(across, down) * depth, position if placed else [0] * 3]
            affine[:3] = np.transpose(steps)
        return _File(
            path,
            (reader.GetNumberOfComponents(), *reader.GetSize()),
            dtype_of(reader),
            affine,
            placed,
            has_size,
            tag(reader, _SERIES),
            tag(reader, _DESCRIPTION),
            sum(numbers(_INSTANCE)),
        )


def _one_series(folder: Path) -> list[_File]:
    """Lone images beside it, such as a localiser or a dose, are passed over."""
    paths = [path for path in image_files(folder) if format_name(path) == "dicom"]
    files = [_header(path) for path in [path for path in paths if not holds_no_image(path)] or paths[:1]]
    renamed = len({file.series for file in files}) == len(files)  # as some anonymisers leave a series
    groups: list[list[_File]] = []
    for file in files:
        alike = (g for g in groups if g[0].shape == file.shape and (renamed or g[0].series == file.series))
        if group := next((g for g in alike if np.allclose(g[0].affine[:, :2], file.affine[:, :2], 0.01, 0.002)), None):
            group.append(file)
        else:
            groups.append([file])
    stacks = [group for group in groups if len(group) > 1] or groups
    if len(stacks) > 1 or (len(stacks[0]) > 1 and stacks[0][0].shape[3] > 1):
        found = some(f"{g[0].description or g[0].path.name} ({len(g)} file(s))" for g in stacks)
        raise InputError(f"holds several DICOM series: {found}. Give each a folder of its own.")
    if others := [group[0].path.name for group in groups if group is not stacks[0]]:
        log.warning("%s: these files are no part of its series, and are passed over: %s.", folder, some(others))
    return stacks[0]


def _in_order(files: Sequence[_File]) -> list[_File]:
    """Along the slices' normal. Without positions, by their numbers."""
    if len(files) > 1 and not all(file.placed for file in files):
        if any(file.placed for file in files) or len({file.number for file in files}) < len(files):
            raise InputError("its DICOM files have no positions or numbers to order them by. Give each as a case.")
        return sorted(files, key=lambda file: file.number)
    return sorted(files, key=lambda file: file.affine[:3, 3] @ files[0].affine[:3, 2])


def _even_step(files: Sequence[_File]) -> Array:
    positions = np.array([file.affine[:3, 3] for file in files])
    step, gaps = (positions[-1] - positions[0]) / (len(files) - 1), np.linalg.norm(np.diff(positions, axis=0), axis=1)

    def pair(index: Any) -> str:
        return f"{files[index].path.name} and {files[index + 1].path.name}"

    if gaps.min() < 1e-3:
        raise InputError(
            f"{pair(gaps.argmin())} lie at one position, as copies, time points or echoes do. "
            "Remove the copies, or split the series with dcm2niix."
        )
    drift = np.linalg.norm(positions - positions[0] - np.arange(len(files))[:, None] * step, axis=1)
    if drift.max() > _TOLERANCE_SLICES * np.linalg.norm(step):
        raise InputError(
            f"its slices are not evenly spaced: {pair(gaps.argmax())} lie {gaps.max():.3g} mm apart, and others "
            f"{gaps.min():.3g} mm. Add any missing slice, or resample the series with dcm2niix or 3D Slicer."
        )
    return step
