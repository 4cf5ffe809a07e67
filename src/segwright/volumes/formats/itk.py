"""NRRD and MetaImage, through SimpleITK. The axes run (i, j, k) from the fastest; any other axis holds channels."""

import math
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from segwright.volumes.box import Array
from segwright.volumes.formats.axes import MM
from segwright.volumes.volume import DecodedOnce, Volume

ORDER = "ijk"
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_HEADER_BYTES = 2**20
_ONE_AT_A_TIME = threading.Lock()  # the NRRD library keeps its errors in globals, and two at once crash the process


@dataclass(frozen=True)
class Segment:
    """One structure of a 3D Slicer segmentation."""

    name: str
    layer: int
    value: int


@dataclass(frozen=True)
class ItkHeader:
    segments: tuple[Segment, ...] = ()
    unit: str = "mm"

    @property
    def is_segmentation(self) -> bool:
        return bool(self.segments)


def read(path: Path) -> Volume:
    reader, fields = opened(path), _fields(path)
    size, dims = reader.GetSize(), min(reader.GetDimension(), 3)
    shape = (math.prod(size[3:]) * reader.GetNumberOfComponents(), *size[:3])
    is_nrrd = _is_nrrd(path)
    placed = not is_nrrd or "space directions" in fields
    unit = (fields.get("space units") or fields.get("units") or "").replace('"', " ").split()[-1:]
    header = ItkHeader(_segments(reader), unit[0] if unit and unit[0].lower() in MM else "mm")
    affine = lps_affine(reader)
    affine[:3] *= MM[header.unit.lower()]

    def decode() -> Array:
        with _ONE_AT_A_TIME:
            array = sitk.GetArrayFromImage(reader.Execute())
        array = array.reshape(math.prod(size[3:]), *size[:dims][::-1], -1)
        return np.moveaxis(array, 0, -1).T.reshape(shape)

    return Volume(
        DecodedOnce(shape, dtype_of(reader), decode),
        LPS_TO_RAS @ affine if placed else affine,
        unit="mm" if placed or "spacings" in fields else "voxel",
        placed=placed,
        header=header,
    )


def write(volume: Volume, path: Path, signature: str) -> None:
    unit = volume.header.unit if isinstance(volume.header, ItkHeader) else "mm"
    affine = (LPS_TO_RAS @ volume.affine if volume.placed else volume.affine)[:3] / MM[unit.lower()]
    array, dims = volume.array.T, len(volume.shape)
    if dims == 2 and affine[2, [0, 1, 3]].any():  # a plane that two coordinates cannot place
        array, dims = array[None], 3
    image = sitk.GetImageFromArray(array if volume.channels > 1 else array[..., 0], isVector=volume.channels > 1)
    spacing = np.linalg.norm(affine[:dims, :dims], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:dims, :dims] / spacing).ravel().tolist())
    image.SetOrigin(affine[:dims, 3].tolist())
    image.SetMetaData("Software", signature)
    with _ONE_AT_A_TIME:
        sitk.WriteImage(image, str(path), useCompression=True, imageIO=_library(path))
    del image
    if unit != "mm" and _is_nrrd(path):  # ITK has no way to write this field
        line = "space units:" + f' "{unit}"' * dims + "\nspace directions:"
        path.write_bytes(path.read_bytes().replace(b"space directions:", line.encode(), 1))
    # ITK says nothing if the disk fills in its last write, or if it takes the file's name for a pattern.
    if not np.array_equal(read(path).array.reshape(volume.array.shape), volume.array):
        raise RuntimeError("it does not read back as it was written")


def writer(path: Path) -> str:
    return tag(opened(path), "Software")


def companions(path: Path) -> list[Path]:
    fields = _fields(path)
    name = fields.get("data file") or fields.get("datafile") or fields.get("elementdatafile")
    return [path.parent / name] if name and (path.parent / name).is_file() else []


def opened(path: Path, library: str = "") -> Any:
    """A reader that has read the header."""
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    reader = sitk.ImageFileReader()
    reader.SetImageIO(library or _library(path))
    reader.SetFileName(str(path))
    with _ONE_AT_A_TIME:
        reader.ReadImageInformation()
    return reader


def tag(reader: Any, key: str) -> str:
    return reader.GetMetaData(key).strip(" \0") if reader.HasMetaDataKey(key) else ""


def dtype_of(reader: Any) -> np.dtype[Any]:
    return sitk.GetArrayViewFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype


def lps_affine(reader: Any) -> Array:
    stored = reader.GetDimension()
    dims, affine = min(stored, 3), np.eye(4)
    affine[:dims, :dims] = (np.reshape(reader.GetDirection(), (stored, stored)) * reader.GetSpacing())[:dims, :dims]
    affine[:dims, 3] = reader.GetOrigin()[:dims]
    return affine


def _is_nrrd(path: Path) -> bool:
    return path.suffix.lower() in (".nrrd", ".nhdr")


def _library(path: Path) -> str:
    return "NrrdImageIO" if _is_nrrd(path) else "MetaImageIO"


def _fields(path: Path) -> dict[str, str]:
    """The header's lines. ITK does not say which of its values the file stated, or in what unit."""
    with path.open("rb") as file:
        text = re.split(rb"\r?\n\r?\n|(?<== LOCAL)", file.read(_HEADER_BYTES), maxsplit=1)[0].decode(errors="replace")
    return {key.lower(): value.strip() for key, value in re.findall(r"^([\w ]{1,40}?) *(?:: |= *)(.*)", text, re.M)}


def _segments(reader: Any) -> tuple[Segment, ...]:
    """Before Slicer 4.11, each segment had a layer of its own, with the value 1."""
    numbers = sorted(int(m[1]) for key in reader.GetMetaDataKeys() if (m := re.fullmatch(r"Segment(\d+)_Name", key)))
    return tuple(
        Segment(
            tag(reader, f"Segment{n}_Name"),
            int(tag(reader, f"Segment{n}_Layer") or n),
            int(tag(reader, f"Segment{n}_LabelValue") or 1),
        )
        for n in numbers
    )
