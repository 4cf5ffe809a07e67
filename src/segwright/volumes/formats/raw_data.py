"""Reading the voxels that follow a text header, or lie in files beside it, as in NRRD and MetaImage."""

import bz2
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.box import Array
from segwright.volumes.formats.guards import CUT_SHORT

_NUMBERED_FILES_PATTERN = re.compile(r"(.*%\d*d\S*) +(-?\d+) +(-?\d+) +(-?\d+)( +\d+)?")
_HARMLESS_SURPLUS_BYTES = 4096
_MAX_DATA_FILES = 2**17


@dataclass(frozen=True)
class TextHeader:
    """A header of `length` bytes, as it is stored. If it names no data files, the voxels follow it."""

    fields: dict[str, Any]
    data_files: list[Path]
    length: int


def list_data_files(header: Path, field: str, later_lines: Sequence[str]) -> list[Path]:
    """Return the files that a field names: a file, a `LIST` on later lines, or `slice%03d.raw FIRST LAST STEP`."""
    if field.split()[:1] == ["LIST"]:
        return [header.parent / line.strip() for line in later_lines if line.strip()]
    pattern = _NUMBERED_FILES_PATTERN.fullmatch(field)
    if not pattern:
        return [header.parent / field]
    first, last, step = map(int, pattern.group(2, 3, 4))
    numbers = range(first, last + (1 if step > 0 else -1), step)
    return [header.parent / (pattern[1] % number) for number in numbers[:_MAX_DATA_FILES]]


def read_values(starts: list[tuple[Path, int]], encoding: str, dtype: np.dtype[Any], count: int, skip: int) -> Array:
    """Return `count` values, split equally among the files in `starts`, a list of (file, byte offset of its data).

    `skip` counts the bytes before the values, once decompressed. If it is -1, the values are the last bytes.
    """
    parts = [_read_part(file, start, encoding, dtype, count // len(starts), skip) for file, start in starts]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _read_part(file: Path, start: int, encoding: str, dtype: np.dtype[Any], count: int, skip: int) -> Array:
    data = np.fromfile(file, np.uint8, offset=start)
    if encoding in ("text", "txt", "ascii"):
        numbers = data[max(skip, 0) :].tobytes().replace(b",", b" ").split()
        data = np.array(numbers).astype(np.float64).astype(dtype).view(np.uint8)
        skip = 0
    elif encoding == "hex":
        data = np.frombuffer(bytes.fromhex("".join(data.tobytes().decode().split())), np.uint8)
    elif encoding != "raw":
        decoders = dict.fromkeys(["gzip", "gz", "zlib"], _inflate) | dict.fromkeys(["bzip2", "bz2"], bz2.decompress)
        data = np.frombuffer(decoders[encoding](data.data), np.uint8)
    size = count * dtype.itemsize
    data = data[-size:] if skip == -1 else data[skip:]
    surplus = len(data) - size
    if surplus < 0:
        raise InputError(f"{file.name} holds {len(data):,} bytes of voxels, not the {size:,} declared. {CUT_SHORT}")
    if surplus > _HARMLESS_SURPLUS_BYTES:
        message = "%s holds %d bytes more than its header declares, which are not read. Check its sizes and its type."
        log.warning(message, file, surplus)
    return np.require(data[:size].view(dtype), requirements=["ALIGNED", "WRITEABLE"])


def _inflate(data: memoryview | bytes) -> bytes:
    """Decompress a zlib stream, or each member of a gzip file, and verify its checksum. Trailing bytes are ignored."""
    members: list[bytes] = []
    while not members or data[:2] == b"\x1f\x8b":  # gzip's magic number
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either kind of header
        members.append(stream.decompress(data))
        if not stream.eof:
            raise InputError("its compressed voxels are cut short. Copy or export it again.")
        data = stream.unused_data
    return b"".join(members)
