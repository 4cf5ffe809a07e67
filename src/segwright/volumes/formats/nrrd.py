"""NRRD, and 3D Slicer's segmentations. The axes run (i, j, k) from the fastest; any other axis holds channels."""

import io
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from segwright.errors import InputError
from segwright.volumes.base import BaseVolume, DecodedOnce
from segwright.volumes.box import Array
from segwright.volumes.formats.names import SOFTWARE
from segwright.volumes.formats.nrrd_grid import NrrdSpace, geometry_fields, read_grid
from segwright.volumes.formats.raw_data import TextHeader, list_data_files, read_values

ORDER = "ijk"
_MOST_HEADER_BYTES = 2**24
_SPELLINGS = {"datafile": "data file", "lineskip": "line skip", "byteskip": "byte skip", "centers": "centerings"}
_SPELLINGS |= {"axismins": "axis mins", "axismaxs": "axis maxs"}
_COMPRESSION_LEVEL = 2


@dataclass(frozen=True)
class Segment:
    """One structure of a 3D Slicer segmentation."""

    name: str
    layer: int
    value: int


@dataclass(frozen=True)
class NrrdHeader:
    """What a NRRD file states beyond its grid."""

    space: NrrdSpace
    segments: tuple[Segment, ...]
    is_segmentation: bool
    """Whether 3D Slicer saved it as one, even with no segments."""
    channels_are_time: bool


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the volume of a `.nrrd` or `.nhdr` file."""
    text, pairs = _read_header(path)
    sizes = [int(size) for size in text.fields["sizes"]]
    grid = read_grid(path, text.fields)
    others = [axis for axis in range(len(sizes)) if axis not in grid.axes]
    shape = (math.prod(sizes[axis] for axis in others), *(sizes[axis] for axis in grid.axes))
    dtype = _value_type(text.fields)

    def decode() -> Array:
        stored = _read_voxels(path, text, dtype, math.prod(sizes)).reshape(sizes, order="F")
        return stored.transpose(*reversed(others), *grid.axes).reshape(shape)

    segments = _parse_segments(pairs)
    is_segmentation = bool(segments) or any(key.startswith("Segmentation_") for key in pairs)
    is_sequence = any(re.fullmatch(r"axis \d+ index type", key) for key in pairs)  # 3D Slicer's movies
    header = NrrdHeader(grid.space, segments, is_segmentation, grid.channels_are_time or is_sequence)
    return BaseVolume(DecodedOnce(shape, dtype, decode), grid.affine, unit=grid.unit, placed=grid.placed, header=header)


def write(volume: BaseVolume, path: Path) -> None:
    """Write the volume compressed, in the coordinates of its image."""
    space = volume.header.space if isinstance(volume.header, NrrdHeader) else None
    array, fields = geometry_fields(volume, space)
    fields |= {"encoding": "gzip", "Software": SOFTWARE}
    if path.suffix.lower() == ".nrrd":
        nrrd.write(str(path), array, fields, compression_level=_COMPRESSION_LEVEL)
        return
    if "%" in path.name:
        raise RuntimeError("other programs take the % in its voxel file's name for a pattern")
    # pynrrd's own detached headers take only names in ASCII, with the ending in lower case.
    attached = io.BytesIO()
    nrrd.write(attached, array, fields, compression_level=_COMPRESSION_LEVEL)
    header, _, voxels = attached.getvalue().partition(b"\n\n")
    voxel_file = path.with_suffix(".raw.gz")
    voxel_file.write_bytes(voxels)
    path.write_bytes(header + f"\ndata file: {voxel_file.name}\n".encode())


def companions(path: Path) -> list[Path]:
    """Return the files that hold the header's voxels."""
    return _read_header(path)[0].data_files


def _read_header(path: Path) -> tuple[TextHeader, dict[str, str]]:
    """Return the header and its `key:=value` pairs.

    pynrrd parses only the fields: it would drop letters outside ASCII, and mistake a key for the field of its name.
    """
    lines = []
    with path.open("rb") as file:
        while (line := file.readline(_MOST_HEADER_BYTES).rstrip(b"\r\n")) and file.tell() < _MOST_HEADER_BYTES:
            lines.append(line.decode(errors="replace"))
        length = file.tell()
    if not lines or not lines[0].startswith("NRRD"):
        raise InputError("does not begin as a NRRD file does. Copy or export it again.")
    field_lines = {}
    pairs = {}
    files: list[Path] = []
    for number, text in enumerate(lines[1:], start=1):
        key, _, value = text.partition(":")
        if text.startswith("#") or not value:
            continue
        if value.startswith("="):
            pairs[key] = value[1:].strip()
            continue
        key = _SPELLINGS.get(key.lower(), key.lower())
        if key == "data file":
            files = list_data_files(path, value.strip(), lines[number + 1 :])
        else:
            field_lines[key] = f"{key}:" + re.sub(r"\([^)]*\)", lambda vector: vector[0].replace(" ", ""), value)
    return TextHeader(nrrd.read_header([lines[0], *field_lines.values()]), files, length), pairs


def _value_type(fields: dict[str, Any]) -> np.dtype[Any]:
    """Return the voxels' type. pynrrd gives it only with the values, so one value is read."""
    one_value = {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
    one_value |= {"type": fields["type"].lower(), "endian": fields.get("endian", "little").lower()}
    return nrrd.read_data(one_value, io.BytesIO(bytes(8))).dtype


def _read_voxels(path: Path, text: TextHeader, dtype: np.dtype[Any], count: int) -> Array:
    starts = []
    for file in text.data_files or [path]:
        with file.open("rb") as stream:
            stream.seek(0 if text.data_files else text.length)
            for _ in range(min(text.fields.get("line skip", 0), file.stat().st_size)):
                stream.readline()
            starts.append((file, stream.tell()))
    return read_values(starts, text.fields["encoding"].lower(), dtype, count, text.fields.get("byte skip", 0))


def _parse_segments(pairs: dict[str, str]) -> tuple[Segment, ...]:
    """Return 3D Slicer's segments. Before Slicer 4.11, each had a layer of its own, with the value 1."""
    matches = (re.fullmatch(r"Segment(\d+)_Name", key) for key in pairs)
    numbers = sorted(int(match[1]) for match in matches if match)
    return tuple(
        Segment(
            name=pairs[f"Segment{number}_Name"],
            layer=int(pairs.get(f"Segment{number}_Layer") or number),
            value=int(pairs.get(f"Segment{number}_LabelValue") or 1),
        )
        for number in numbers
    )
