"""A check of a CZI file's list of tiles. Zeiss's library trusts it, and crashes the process if it is damaged."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

from segwright.errors import InputError
from segwright.volumes.formats.guards import CUT_SHORT
from segwright.volumes.formats.names import BIO_FORMATS

_HEADER = struct.Struct("<10s70xIQ")  # a signature, this file's number among the parts, and the directory's position
_DIRECTORY = struct.Struct("<16xQ8xI124x")  # its bytes and its entries
_ENTRY = struct.Struct("<2s4xQI10xI")  # a signature, the tile's position, its part and its number of axes
_TILE = struct.Struct("<32xIIQ")  # the bytes of its metadata, attachments and pixels. A copy of its entry follows.
_SEGMENT_BYTES = 32
_BYTES_PER_AXIS = 20
_MAX_AXES = 40
_DAMAGED = f"is not a whole CZI file. {CUT_SHORT}"


def check_layout(path: Path) -> None:
    """Refuse a file whose tiles are not where it lists them, or lie in further files, which the library misreads."""
    length = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        signature, own_part, directory = _unpack(file, 0, _HEADER)
        size, count = _unpack(file, directory, _DIRECTORY)
        if signature != b"ZISRAWFILE" or directory + size > length:
            raise InputError(_DAMAGED)
        entry = directory + _DIRECTORY.size
        for _ in range(count):
            kind, tile, part, axes = _unpack(file, entry, _ENTRY)
            entry += _ENTRY.size + axes * _BYTES_PER_AXIS
            if kind != b"DV" or entry > directory + _SEGMENT_BYTES + size:
                raise InputError(_DAMAGED)
            if part or own_part:
                raise InputError(f"is one of several files of one image, which Segwright does not read. {BIO_FORMATS}")
            own_axes = _unpack(file, tile + _TILE.size, _ENTRY)[-1]
            if max(axes, own_axes) > _MAX_AXES or tile + sum(_unpack(file, tile, _TILE)) > length:
                raise InputError(_DAMAGED)


def _unpack(file: BinaryIO, position: int, layout: struct.Struct) -> tuple[Any, ...]:
    if position + layout.size > file.seek(0, 2):
        raise InputError(_DAMAGED)
    file.seek(position)
    return layout.unpack(file.read(layout.size))
