"""NRRD, and 3D Slicer's segmentations. The axes are (i, j, k), fastest first; any other axis becomes channels."""

import io
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import nrrd
import numpy as np

from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.base import BaseVolume, DecodedOnce, Unit
from segwright.volumes.box import Array
from segwright.volumes.formats.axes import MAX_COLOURS
from segwright.volumes.formats.header import MM_PER_UNIT
from segwright.volumes.formats.names import SOFTWARE
from segwright.volumes.formats.raw_data import TextHeader, list_data_files, read_values
from segwright.volumes.orientation import affine_from_steps

ORDER = "ijk"
_MAX_HEADER_BYTES = 2**24
_FIELD_ALIASES = {"datafile": "data file", "lineskip": "line skip", "byteskip": "byte skip", "centers": "centerings"}
_FIELD_ALIASES |= {"axismins": "axis mins", "axismaxs": "axis maxs"}
_LPS = "left-posterior-superior"
_FULL_SPACE_NAMES = {"ras": "right-anterior-superior", "las": "left-anterior-superior", "lps": _LPS}
_SIGNS_TO_RAS = {_FULL_SPACE_NAMES["ras"]: (1, 1, 1), _FULL_SPACE_NAMES["las"]: (-1, 1, 1)}
_DOMAIN_KINDS = ("domain", "space", "time", "???", "none")
_PIXELS = ("pixel", "pixels", "px", "voxel", "voxels")


@dataclass(frozen=True)
class Segment:
    """One structure of a 3D Slicer segmentation."""

    name: str
    layer: int
    value: int


@dataclass(frozen=True)
class NrrdSpace:
    """A header's coordinate system, which is reused for its mask. `name` is empty if only the dimension is given."""

    name: str
    unit: str = ""

    @property
    def signs(self) -> Array:
        """The signs that convert the coordinates to RAS. A space that names no anatomy is LPS, as in ITK."""
        return np.array(_SIGNS_TO_RAS.get(self.name, (-1, -1, 1)))


@dataclass(frozen=True)
class NrrdHeader:
    """A NRRD file's metadata, apart from its grid. A 3D Slicer segmentation may have no segments."""

    space: NrrdSpace
    segments: tuple[Segment, ...]
    is_segmentation: bool
    channels_are_time: bool


class _Grid(NamedTuple):
    axes: list[int]  # the stored axes that become i, j and k
    affine: Array
    unit: Unit
    space: NrrdSpace
    channels_are_time: bool


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the volume of a `.nrrd` or `.nhdr` file."""
    text, pairs = _read_header(path)
    sizes = [int(size) for size in text.fields["sizes"]]
    kinds = [kind.lower() for kind in text.fields.get("kinds") or ["domain"] * len(sizes)]
    if "complex" in kinds:
        raise InputError("holds complex values. Export it with one real number a voxel and channel.")
    placed = "space directions" in text.fields
    grid = _placed_grid(text.fields, kinds) if placed else _unplaced_grid(path, text.fields, kinds)
    others = [axis for axis in range(len(sizes)) if axis not in grid.axes]
    shape = (math.prod(sizes[axis] for axis in others), *(sizes[axis] for axis in grid.axes))
    value_type = {"type": text.fields["type"].lower(), "endian": text.fields.get("endian", "little").lower()}
    one_value = value_type | {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
    dtype = nrrd.read_data(one_value, io.BytesIO(bytes(8))).dtype  # pynrrd reveals the dtype only by reading data

    def decode() -> Array:
        stored = _read_voxels(path, text, dtype, math.prod(sizes)).reshape(sizes, order="F")
        return stored.transpose(*reversed(others), *grid.axes).reshape(shape)

    matches = filter(None, (re.fullmatch(r"Segment(\d+)_Name", key) for key in pairs))
    segments = tuple(_parse_segment(pairs, number) for number in sorted(int(match[1]) for match in matches))
    is_segmentation = bool(segments) or any(key.startswith("Segmentation_") for key in pairs)
    is_sequence = any(re.fullmatch(r"axis \d+ index type", key) for key in pairs)  # 3D Slicer's movies
    header = NrrdHeader(grid.space, segments, is_segmentation, grid.channels_are_time or is_sequence)
    return BaseVolume(DecodedOnce(shape, dtype, decode), grid.affine, unit=grid.unit, placed=placed, header=header)


def write(volume: BaseVolume, path: Path) -> None:
    """Write the volume compressed. If it has a NRRD header, keep that header's coordinate system and unit."""
    array, fields = _make_geometry(volume, volume.header.space if isinstance(volume.header, NrrdHeader) else None)
    fields |= {"encoding": "gzip", "Software": SOFTWARE}
    if path.suffix.lower() == ".nrrd":
        nrrd.write(str(path), array, fields, compression_level=2)
        return
    attached = io.BytesIO()  # pynrrd's detached headers need an ASCII name with a lower-case extension
    nrrd.write(attached, array, fields, compression_level=2)
    header, _, voxels = attached.getvalue().partition(b"\n\n")
    voxel_file = path.with_suffix(".raw.gz")
    voxel_file.write_bytes(voxels)
    path.write_bytes(header + f"\ndata file: {voxel_file.name}\n".encode())


def companions(path: Path) -> list[Path]:
    """Return the files that contain the header's voxels."""
    return _read_header(path)[0].data_files


def _read_header(path: Path) -> tuple[TextHeader, dict[str, str]]:
    """Return the header and its `key:=value` pairs, which pynrrd would mix with its fields and strip to ASCII."""
    lines = []
    with path.open("rb") as file:
        while (line := file.readline(_MAX_HEADER_BYTES).rstrip(b"\r\n")) and file.tell() < _MAX_HEADER_BYTES:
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
        key = _FIELD_ALIASES.get(key.lower(), key.lower())
        if key == "data file":
            files = list_data_files(path, value.strip(), lines[number + 1 :])
        else:
            field_lines[key] = f"{key}:" + re.sub(r"\([^)]*\)", lambda vector: vector[0].replace(" ", ""), value)
    return TextHeader(nrrd.read_header([lines[0], *field_lines.values()]), files, length), pairs


def _read_voxels(path: Path, text: TextHeader, dtype: np.dtype[Any], count: int) -> Array:
    starts = []
    for file in text.data_files or [path]:
        with file.open("rb") as stream:
            stream.seek(0 if text.data_files else text.length)
            for _ in range(min(text.fields.get("line skip", 0), file.stat().st_size)):
                stream.readline()
            starts.append((file, stream.tell()))
    return read_values(starts, text.fields["encoding"].lower(), dtype, count, text.fields.get("byte skip", 0))


def _parse_segment(pairs: dict[str, str], number: int) -> Segment:
    """Return the segment with this number. Before 3D Slicer 4.11, each segment had a separate layer and the value 1."""
    layer = int(pairs.get(f"Segment{number}_Layer") or number)
    return Segment(pairs[f"Segment{number}_Name"], layer, int(pairs.get(f"Segment{number}_LabelValue") or 1))


def _make_geometry(volume: BaseVolume, space: NrrdSpace | None) -> tuple[Array, dict[str, Any]]:
    """Return the array to store, fastest axis first, and the fields that put it on the volume's grid."""
    array = volume.array
    dims = len(volume.shape)
    if space is None:
        is_in_plane = dims == 2 and not volume.affine[2, [0, 1, 3]].any()
        space = NrrdSpace("" if is_in_plane else _LPS)
        if dims == 2 and volume.placed and not is_in_plane:  # ITK needs a third axis to place a 2D image in 3D
            array = array[..., None]
            dims = 3
    affine = volume.affine[:3] / MM_PER_UNIT.get(space.unit.lower(), 1.0)
    channel_axes = 1 if volume.channels > 1 else 0
    fields: dict[str, Any] = {"kinds": ["vector"] * channel_axes + ["domain"] * dims}
    if volume.placed:
        affine = (affine * space.signs[:, None])[: 3 if space.name else dims]
        fields |= {"space": space.name} if space.name else {"space dimension": dims}
        fields["space directions"] = np.vstack([np.full((channel_axes, len(affine)), np.nan), affine.T[:dims]])
        fields["space origin"] = affine[:, 3]
        if space.unit:
            fields["space units"] = [space.unit] * len(affine)
    elif volume.unit == "mm":
        signs = np.where(np.diag(affine)[:dims] < 0, -1, 1)
        fields["spacings"] = [np.nan] * channel_axes + list(np.linalg.norm(affine[:, :dims], axis=0) * signs)
        fields["units"] = [""] * channel_axes + [space.unit or "mm"] * dims
    return array if volume.channels > 1 else array[0], fields


def _placed_grid(fields: dict[str, Any], kinds: list[str]) -> _Grid:
    # Depending on a pynrrd setting, an axis without a direction is None, or a row of NaN.
    rows = [0.0 if row is None else row for row in fields["space directions"]]
    directions = np.nan_to_num(np.array(np.broadcast_arrays(*rows), dtype=float))
    origin = np.nan_to_num(fields.get("space origin", np.zeros(directions.shape[1])))
    space_dims = min(directions.shape[1], 3)  # a fourth coordinate is time
    directed_axes = [axis for axis, step in enumerate(directions) if step[:space_dims].any()]
    axes = [axis for axis in directed_axes if kinds[axis] != "time"]
    if len(axes) not in (2, 3):
        raise InputError(f"has {len(axes)} axes with a direction in space. Give an image with 2 or 3.")
    units = [*fields.get("space units", []), "", "", ""][:space_dims]
    stated = fields.get("space", "").lower()
    name = _FULL_SPACE_NAMES.get(stated.removesuffix("t"), stated.removesuffix("-time")).replace("3d", "3D")
    space = NrrdSpace(name or (_LPS if space_dims > len(axes) else ""), units[0])
    to_ras = np.eye(3, space_dims) * space.signs[:, None] * [MM_PER_UNIT.get(unit.lower(), 1.0) for unit in units]
    affine = affine_from_steps(to_ras @ directions[axes, :space_dims].T, to_ras @ origin[:space_dims])
    is_time = "time" in kinds or "time" in stated or stated in ("rast", "last", "lpst")
    return _Grid(axes, affine, "voxel" if units[0].lower() in _PIXELS else "mm", space, is_time)


def _unplaced_grid(path: Path, fields: dict[str, Any], kinds: list[str]) -> _Grid:
    sizes = fields["sizes"]
    units = fields.get("units") or [""] * len(sizes)
    spacings = _spacings(fields) * [np.nan if u.lower() in _PIXELS else MM_PER_UNIT.get(u.lower(), 1.0) for u in units]
    axes = [axis for axis, kind in enumerate(kinds) if kind in _DOMAIN_KINDS]
    if len(axes) > 2 and sizes[axes[0]] <= MAX_COLOURS and np.isnan(spacings[axes]).tolist()[:3] == [1, 0, 0]:
        axes = axes[1:]  # a short first axis without a spacing is the colour axis, even where no kind says so
    axes = sorted(axes, key=lambda axis: kinds[axis] == "time")[:3]
    if len(axes) < 2:
        raise InputError(f"has {len(axes)} spatial axes. Give an image with 2 or 3.")
    steps = spacings[axes]
    is_stated = np.isfinite(steps) & (steps != 0)
    needs_spacing = sizes[axes] > 1
    has_size = is_stated.any() and is_stated[needs_spacing].all()
    if kinds[axes[-1]] == "time" and needs_spacing[-1]:
        log.warning("%s is a movie. Its frames are time points, but are read as slices, with no voxel size.", path)
        has_size = False
    elif is_stated.any() and not has_size:
        log.warning("%s states the spacing of only some axes, so it is read with no voxel size.", path)
    affine = np.eye(4)
    if has_size:
        affine[: len(axes), : len(axes)] = np.diag(np.where(is_stated, steps, 1))
    is_time = any(kind == "time" for axis, kind in enumerate(kinds) if axis not in axes)
    return _Grid(axes, affine, "mm" if has_size else "voxel", NrrdSpace("", units[axes[0]]), is_time)


def _spacings(fields: dict[str, Any]) -> Array:
    """Return each axis's spacing, from `spacings` or else from the axis's extent. NaN means unknown."""
    sizes = fields["sizes"]
    unknown = np.full(len(sizes), np.nan)
    is_on_nodes = np.array(fields.get("centerings") or ["cell"] * len(sizes)) == "node"
    extents = fields.get("axis maxs", unknown) - fields.get("axis mins", unknown)
    stated = fields.get("spacings", unknown)
    return np.where(np.isnan(stated), extents / np.maximum(sizes - is_on_nodes, 1), stated)
