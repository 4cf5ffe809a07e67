"""Reading the voxels that follow a text header, or lie in files beside it, as in NRRD and MetaImage."""

import bz2
import logging
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import InputError
from segwright.volumes.box import Array

_PATTERN = re.compile(r"(.*%\d*d\S*) +(-?\d+) +(-?\d+) +(-?\d+)( +\d+)?")
_GZIP_MAGIC = b"\x1f\x8b"
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32
_HARMLESS_SURPLUS_BYTES = 4096
_MOST_FILES = 2**17
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextHeader:
    """A header as it is stored."""

    fields: dict[str, Any]
    data_files: list[Path]
    """The files that hold the voxels. If there are none, the voxels follow the header."""
    length: int
    """The header's length in bytes."""


def list_data_files(header: Path, field: str, later_lines: Sequence[str]) -> list[Path]:
    """Return the files that a field names: one, a `LIST` on the later lines, or `slice%03d.raw FIRST LAST STEP`."""
    names = [field]
    pattern = _PATTERN.fullmatch(field)
    if field.split()[:1] == ["LIST"]:
        names = [line.strip() for line in later_lines if line.strip()]
    elif pattern:
        first, last, step = map(int, pattern.group(2, 3, 4))
        numbers = range(first, last + (1 if step > 0 else -1), step)
        names = [pattern[1] % number for number in numbers[:_MOST_FILES]]
    return [header.parent / name for name in names]


def read_values(
    starts: Sequence[tuple[Path, int]], encoding: str, dtype: np.dtype[Any], count: int, skip: int
) -> Array:
    """Return `count` values in equal parts from some files, each with the byte at which its data begins.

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
    elif encoding != "raw":
        data = np.frombuffer(_DECODERS[encoding](data.data), np.uint8)
    size = count * dtype.itemsize
    data = data[-size:] if skip == -1 else data[skip:]
    if len(data) < size:
        raise InputError(
            f"{file.name} holds {len(data):,} bytes of voxels, but the header declares {size:,}. It is cut short, or "
            "its header is damaged. Copy or export it again."
        )
    if len(data) > size + _HARMLESS_SURPLUS_BYTES:
        log.warning(
            "%s holds %d bytes more than its header declares, which are not read. Check its sizes and its type.",
            file,
            len(data) - size,
        )
    return np.require(data[:size].view(dtype), requirements=["ALIGNED", "WRITEABLE"])


def _inflate(data: memoryview | bytes) -> bytes:
    """Decompress a zlib stream, or each member of a gzip file, and verify its checksum. Later bytes do no harm."""
    members: list[bytes] = []
    while not members or data[:2] == _GZIP_MAGIC:
        stream = zlib.decompressobj(_ZLIB_OR_GZIP)
        members.append(stream.decompress(data))
        if not stream.eof:
            raise InputError("its compressed voxels are cut short. Copy or export it again.")
        data = stream.unused_data
    return b"".join(members)


_DECODERS: dict[str, Callable[[memoryview], bytes]] = {
    "gzip": _inflate,
    "gz": _inflate,
    "zlib": _inflate,
    "bzip2": bz2.decompress,
    "bz2": bz2.decompress,
    "hex": lambda data: bytes.fromhex("".join(bytes(data).decode().split())),
}
