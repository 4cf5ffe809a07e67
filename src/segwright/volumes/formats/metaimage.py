"""MetaImage, through SimpleITK. The axes are (i, j, k), fastest first. A fourth axis or a vector becomes channels."""

import math
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.base import BaseVolume, DecodedOnce
from segwright.volumes.box import Array
from segwright.volumes.formats.header import MM_PER_UNIT
from segwright.volumes.formats.names import SOFTWARE
from segwright.volumes.formats.raw_data import TextHeader, list_data_files, read_values
from segwright.volumes.orientation import LPS_TO_RAS, channels_first, ras_affine

ORDER = "ijk"
_MAX_HEADER_BYTES = 2**22
_POSITION_FIELDS = ("Offset", "Position", "Origin", "TransformMatrix", "Rotation", "Orientation")


@dataclass(frozen=True)
class MetaImageHeader:
    """The unit of length of an image, which is reused for its mask."""

    unit: str


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the volume of a `.mha` or `.mhd` file."""
    text = _read_header(path)  # ITK does not distinguish the file's values from its defaults
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size = reader.GetSize()
    shape = (math.prod(size[3:]) * reader.GetNumberOfComponents(), *size[:3])
    stored_type = sitk.GetArrayViewFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype
    slope = float(text.fields.get("ElementToIntensityFunctionSlope", 1)) or 1.0
    intercept = float(text.fields.get("ElementToIntensityFunctionOffset", 0))
    is_scaled = (slope, intercept) != (1, 0)

    def decode() -> Array:
        stored = channels_first(_read_voxels(path, text, stored_type, math.prod(shape)), size)
        return stored.astype(np.float32) * slope + intercept if is_scaled else stored

    unit = text.fields.get("DistanceUnits", "mm").lower()
    header = MetaImageHeader(unit if unit in MM_PER_UNIT else "mm")
    spacing = np.array(reader.GetSpacing())
    has_size = "ElementSpacing" in text.fields or "ElementSize" in text.fields
    if any(side == 0 and length > 1 for side, length in zip(spacing[:3], size, strict=False)):
        log.warning("%s states a spacing of 0, so it is read with no voxel size.", path)
        has_size = False
    affine = ras_affine(reader, np.where(has_size & (spacing != 0), spacing, 1))
    affine[:3] *= MM_PER_UNIT[header.unit] if has_size else 1
    voxels = DecodedOnce(shape, np.dtype(np.float32) if is_scaled else stored_type, decode)
    placed = any(key in text.fields for key in _POSITION_FIELDS)
    return BaseVolume(voxels, affine, unit="mm" if has_size else "voxel", placed=placed, header=header)


def write(volume: BaseVolume, path: Path) -> None:
    """Write the volume compressed, and check that it reads back."""
    unit = volume.header.unit if isinstance(volume.header, MetaImageHeader) and volume.unit == "mm" else "mm"
    affine = (LPS_TO_RAS @ volume.affine)[:3] / MM_PER_UNIT[unit]
    array = volume.array.T
    dims = len(volume.shape)
    if dims == 2 and affine[2, [0, 1, 3]].any():  # the plane lies outside z = 0, so it needs three coordinates
        array = array[None]
        dims = 3
    image = sitk.GetImageFromArray(array if volume.channels > 1 else array[..., 0], isVector=volume.channels > 1)
    spacing = np.linalg.norm(affine[:dims, :dims], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:dims, :dims] / spacing).ravel().tolist())
    image.SetOrigin(affine[:dims, 3].tolist())
    image.SetMetaData("Software", SOFTWARE)
    sitk.WriteImage(image, str(path), useCompression=True, imageIO="MetaImageIO")
    del image
    _correct_header(path, volume, unit)
    try:  # ITK reports no error if the disk fills during its last write
        read(path, label=False).array  # noqa: B018 (the voxels are decoded on first use)
    except InputError as error:
        raise RuntimeError("it does not read back as it was written") from error


def companions(path: Path) -> list[Path]:
    """Return the files that contain the header's voxels."""
    return _read_header(path).data_files


def _read_header(path: Path) -> TextHeader:
    fields = {}
    with path.open("rb") as file:
        for line in iter(partial(file.readline, _MAX_HEADER_BYTES), b""):
            field = re.match(r"\s*(\w+)\s*[=:](.*)", line.decode(errors="replace"))
            if field:
                fields[field[1]] = field[2].strip()
            if "ElementDataFile" in fields or file.tell() >= _MAX_HEADER_BYTES:
                break
        length = file.tell()
        name = fields.get("ElementDataFile", "LOCAL")
        later_lines = file.read(_MAX_HEADER_BYTES).decode().splitlines() if name.startswith("LIST") else []
    return TextHeader(fields, [] if name.upper() == "LOCAL" else list_data_files(path, name, later_lines), length)


def _read_voxels(path: Path, text: TextHeader, dtype: np.dtype[Any], count: int) -> Array:
    """Read the voxels without ITK, which returns whatever it could decompress of a damaged file, with no error."""
    is_big_endian = _is_true(text.fields.get("BinaryDataByteOrderMSB", text.fields.get("ElementByteOrderMSB", "")))
    stored_type = dtype.newbyteorder(">" if is_big_endian else "<")
    encoding = "raw" if _is_true(text.fields.get("BinaryData", "True")) else "text"
    if _is_true(text.fields.get("CompressedData", "")):
        encoding = "zlib"
    header_size = int(text.fields.get("HeaderSize", 0))
    start = max(header_size, 0) or (0 if text.data_files else text.length)
    skip = -1 if header_size == -1 and encoding == "raw" else 0
    files = text.data_files or [path]
    if not files[0].exists() and Path(f"{files[0]}.gz").exists():  # MetaIO looks there too
        files = [Path(f"{file}.gz") for file in files]
        encoding = "gzip"
    return read_values([(file, start) for file in files], encoding, stored_type, count, skip)


def _is_true(value: str) -> bool:
    return value.startswith(("T", "t", "1"))


def _correct_header(path: Path, volume: BaseVolume, unit: str) -> None:
    """Correct what ITK wrote: it always writes a position and a spacing, and never a unit."""
    unknown_fields = [] if volume.placed else [*_POSITION_FIELDS, "CenterOfRotation", "AnatomicalOrientation"]
    unknown_fields += [] if volume.unit == "mm" else ["ElementSpacing"]
    if not unknown_fields and unit == "mm":
        return
    header, keyword, rest = path.read_bytes().partition(b"ElementDataFile")
    lines = [line for line in header.decode().splitlines() if line.partition(" ")[0] not in unknown_fields]
    lines += [] if unit == "mm" else [f"DistanceUnits = {unit}"]
    path.write_bytes("\n".join([*lines, ""]).encode() + keyword + rest)
