"""MRC, with headers by mrcfile. A section is stored from its bottom row up, and read upright, as IMOD shows it."""

import gzip
import math
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from segwright.errors import InputError, require_extra
from segwright.volumes.base import BaseVolume, DecodedOnce, LazyVoxels
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.formats.guards import CUT_SHORT, MAX_GZIP_RATIO, require_file_size
from segwright.volumes.formats.header import ImageHeader, Scale, make_volume
from segwright.volumes.formats.names import SOFTWARE

ORDER = "zyx"
_GEOMETRY = ("nxstart", "nystart", "nzstart", "mx", "my", "mz", "cella", "cellb", "mapc", "mapr", "maps", "origin")
_IMOD_STAMP = 1146047817
_IMOD_STAMP_OFFSET = 152  # flags follow the stamp, and their lowest bit means signed bytes
_MRC_2014 = 20140
_VOLUME_STACKS = range(401, 631)  # of space groups
_ANGSTROMS_PER_MM = 1e7


@dataclass(frozen=True)
class MrcHeader(ImageHeader):
    """The fields of an image's header that place it, which are reused for its mask."""

    geometry: tuple[tuple[str, Any], ...] = ()


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the file's sections in their stored order."""
    mrcfile = _import_library()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="mrcfile")  # files from before 2000 lack the format's signature
        with mrcfile.open(path, permissive=True, header_only=True) as file:
            header = file.header
    if min(header.nx, header.ny, header.nz) < 1 or header.nsymbt < 0:
        raise InputError(f"is not an MRC image. {CUT_SHORT}")
    if header.ispg in _VOLUME_STACKS and header.nz > header.mz:
        raise InputError("is a stack of several volumes. Save each as a file of its own.")
    dtype = mrcfile.utils.data_dtype_from_header(header)
    shape = (1, int(header.ny), int(header.nx)) if header.nz == 1 else (1, *map(int, header[["nz", "ny", "nx"]].item()))
    offset = header.nbytes + int(header.nsymbt)
    is_packed = path.suffix.lower() == ".gz"
    needed = offset + math.prod(shape) * dtype.itemsize
    require_file_size(shape[1:], needed, path.stat().st_size, MAX_GZIP_RATIO if is_packed else 1)
    is_shifted = False
    if header.mode == 0:
        stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, _IMOD_STAMP_OFFSET)
        seems_signed = header.dmax <= 127 and (header.dmin < 0 or header.nversion >= _MRC_2014)
        is_signed = flags & 1 if stamp == _IMOD_STAMP else seems_signed
        is_shifted = bool(label and stamp == _IMOD_STAMP and is_signed and header.dmin < 0)  # IMOD stores 0 as -128
        dtype = np.dtype(np.int8 if is_signed and not is_shifted else np.uint8)
    read_box = partial(_read_box, path, dtype, offset, shape, is_shifted)
    whole = partial(read_box, Box.of(shape).slices)
    voxels = DecodedOnce(shape, dtype, whole) if is_packed else LazyVoxels(shape, dtype, read_box)
    geometry = tuple((name, header[name].item()) for name in _GEOMETRY)
    return make_volume(voxels, MrcHeader(geometry, scales=_read_scales(header)[1 - len(shape) :]), path, label=label)


def write(volume: BaseVolume, path: Path) -> None:
    """Write a volume of one channel, plane by plane. Integers are stored in 16 bits, which no program misreads."""
    mrcfile = _import_library()
    if volume.channels > 1 or path.suffix.lower() == ".gz":
        raise InputError(f"{path.name}: an MRC file is written with one channel, and not packed. Save it as .ome.tif.")
    dtype = np.dtype({"f": np.float32, "i": np.int16}.get(volume.voxels.dtype.kind, np.uint16))
    plane = volume.shape[-2:]
    with mrcfile.new_mmap(path, volume.shape, mrcfile.utils.mode_from_dtype(dtype), overwrite=True) as file:
        lowest = math.inf
        highest = -math.inf
        total = 0.0
        for index in np.ndindex(volume.shape[:-2]):
            values = volume.read(Box.of((*[1] * len(index), *plane), (*index, 0, 0))).reshape(plane)
            if dtype.kind != "f" and (values != values.astype(dtype)).any():
                raise InputError(f"{path.name}: an MRC file cannot hold integers beyond 16 bits. Save it as .ome.tif.")
            file.data[index] = values[::-1]
            lowest = min(lowest, values.min())
            highest = max(highest, values.max())
            total += values.sum(dtype=float)
        file.header.dmin = lowest  # IMOD takes its contrast from these
        file.header.dmax = highest
        file.header.dmean = total / math.prod(volume.shape)
        file.header.label[0] = SOFTWARE
        if isinstance(volume.header, MrcHeader):
            for name, value in volume.header.geometry:
                file.header[name] = value
        if volume.unit == "mm":
            file.header.cella = _measure_cell(file.header, volume.spacing)


def _import_library() -> ModuleType:
    require_extra("mrc", "An MRC file", "mrcfile")
    import mrcfile

    return mrcfile


def _list_axes(header: Any) -> list[str]:
    """Return the cell's axes along which the sections, the rows and the columns are counted."""
    numbers = [int(header.maps), int(header.mapr), int(header.mapc)]
    if any(numbers) and sorted(numbers) != [1, 2, 3]:
        raise InputError(f"maps its axes to {numbers[::-1]}, not to 1, 2 and 3. Rewrite it with IMOD's newstack.")
    return ["xyz"[number - 1] for number in numbers] if any(numbers) else list("zyx")


def _read_scales(header: Any) -> tuple[Scale, ...]:
    """Return the steps along sections, rows and columns. Exactly 1 angstrom is what IMOD writes for an unknown size."""
    sizes = [float(header.cella[axis]) / (int(header[f"m{axis}"]) or math.inf) for axis in _list_axes(header)]
    return () if set(sizes) == {1} else tuple(Scale(size, "angstrom") for size in sizes)


def _measure_cell(header: Any, spacing: tuple[float, ...]) -> tuple[float, ...]:
    """Return the cell's lengths along x, y and z in angstroms. A single section keeps its thickness."""
    steps = zip(_list_axes(header)[-len(spacing) :], spacing, strict=True)
    lengths = {axis: size * _ANGSTROMS_PER_MM * int(header[f"m{axis}"]) for axis, size in steps}
    return tuple(lengths.get(axis, header.cella[axis]) for axis in "xyz")


def _read_box(
    path: Path, dtype: np.dtype[Any], offset: int, shape: Shape, is_shifted: bool, key: tuple[slice, ...]
) -> Array:
    if path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            data = file.read(offset + math.prod(shape) * dtype.itemsize + 1)  # one more, to reach the checksum
        stored = np.frombuffer(data, dtype, math.prod(shape), offset)
    else:
        stored = np.memmap(path, dtype, "r", offset, shape)
    values = np.array(stored.reshape(shape)[..., ::-1, :][key])
    return values ^ np.uint8(128) if is_shifted else values
