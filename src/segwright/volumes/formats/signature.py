"""The line in a mask's header that says that Segwright wrote it, and that nobody has drawn on it since."""

import zlib
from pathlib import Path

import numpy as np

from segwright.volumes.volume import Volume

_WORDS = "Segwright mask"


def signature(mask: Volume, source: Path | None) -> str:
    """With checksums of its voxels and of its image's path. NIfTI leaves room for 80 letters."""
    return f"{_WORDS} {_checksum(mask)} {'' if source is None else source_mark(source)}".strip()


def source_mark(source: Path) -> str:
    return f"{zlib.crc32(bytes(source.resolve())):08x}"


def marks(line: str) -> list[str] | None:
    """Those that the line has: the checksum, then the source's. None if it is no signature."""
    return line.removeprefix(_WORDS).split() if line.startswith(_WORDS) else None


def is_unedited(mask: Volume, line: str) -> bool:
    """Editors keep a header's text when they save."""
    return (found := marks(line)) is not None and found[:1] in ([], [_checksum(mask)])


def _checksum(mask: Volume) -> str:
    """Of each voxel's low byte, in an order that every format keeps."""
    total = 0
    with np.errstate(invalid="ignore"):
        for channel in mask.in_order("zyx").array:
            for part in channel:
                total = zlib.crc32(part.astype(np.uint8, order="C").data, total)
    return f"{total:08x}"
