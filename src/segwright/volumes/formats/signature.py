"""The line in a mask's header that says that Segwright wrote it, and that nobody has drawn on it since."""

import math
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from segwright.volumes.blocks import Blocks
from segwright.volumes.box import Array
from segwright.volumes.volume import Volume

_WORDS = "Segwright mask"
_BY_BOX, _UNCHECKED = "box-", "unchecked"
_SIDES, _MOST_CHECKED = {2: 2048, 3: 128}, 2**34


def signature(mask: Volume, source: Path | None) -> str:
    """With checksums of its voxels and of its image's path. NIfTI leaves room for 80 letters."""
    return f"{_WORDS} {_checksum(mask)} {'' if source is None else source_mark(source)}".strip()


def signature_by_box(mask: Volume, source: Path, job: str) -> str:
    """For a mask that need not fit in memory. One too large to read again is never taken for unedited."""
    checksum = _checksum_by_box(mask) if math.prod(mask.shape) <= _MOST_CHECKED else _UNCHECKED
    return f"{_WORDS} {checksum} {source_mark(source)} {job}"


def source_mark(source: Path) -> str:
    return f"{zlib.crc32(bytes(source.resolve())):08x}"


def marks(line: str) -> list[str] | None:
    """Those that the line has: the checksum, then the source's. None if it is no signature."""
    return line.removeprefix(_WORDS).split() if line.startswith(_WORDS) else None


def is_unedited(mask: Volume, line: str) -> bool:
    """Editors keep a header's text when they save."""
    if not (found := marks(line)):
        return found is not None
    return found[0] != _UNCHECKED and found[0] == (_checksum_by_box if found[0].startswith(_BY_BOX) else _checksum)(
        mask
    )


def _checksum_by_box(mask: Volume) -> str:
    dims = len(mask.shape)
    return _BY_BOX + _of_values(map(mask.read, Blocks(mask.shape, (_SIDES[dims],) * dims).boxes()))


def _checksum(mask: Volume) -> str:
    """In an order that every format keeps."""
    return _of_values(part for channel in mask.in_order("zyx").array for part in channel)


def _of_values(parts: Iterable[Array]) -> str:
    """Whatever type holds them."""
    total = 0
    with np.errstate(invalid="ignore"):
        for part in parts:
            low = part.astype(np.uint8, order="C")
            total = zlib.crc32((low if np.array_equal(low, part) else part.astype(np.float64, order="C")).data, total)
    return f"{total:08x}"
