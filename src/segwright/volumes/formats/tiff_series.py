"""Choosing which of a TIFF's images to read, and checking that the file can hold it."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segwright.volumes.formats.guards import BEST_DEFLATION, BEST_LZW, BEST_PACKING, require_file_size

_PREVIEW = re.compile("thumbnail|preview|overview|macro|label", re.IGNORECASE)
_PACKING = {1: 1, 5: BEST_LZW, 8: BEST_DEFLATION, 32773: 64, 32946: BEST_DEFLATION}
"""The most bytes that one can stand for, by the Compression tag: none, LZW, deflate, PackBits and deflate again."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageSummary:
    """The size and name of one of a file's images."""

    height: int
    width: int
    name: str = ""
    is_preview: bool = False
    """Whether the file marks it as a reduced copy or a transparency mask."""

    def is_preview_of(self, other: "ImageSummary") -> bool:
        """Return whether it is a thumbnail of the other, a level of its pyramid, or a picture of its slide."""
        if self.is_preview and not other.is_preview:
            return True
        if 2 * self.height * self.width > other.height * other.width:
            return False
        is_alike = abs(self.height - self.width * other.height / other.width) <= 1.5
        return is_alike or bool(_PREVIEW.search(self.name))


def choose_main_image(summaries: Sequence[ImageSummary], path: Path) -> int:
    """Return the index of the first image that is no preview. Warns of any further ones."""
    largest = max(summaries, key=lambda summary: (not summary.is_preview, summary.height * summary.width))
    images = [index for index, summary in enumerate(summaries) if not summary.is_preview_of(largest)]
    if len(images) > 1:
        log.warning(
            "%s holds %d more image(s), such as other positions. Only the first is read. Save each as a file of its "
            "own, as `bfconvert FILE NEW_%%s.ome.tif` does.",
            path,
            len(images) - 1,
        )
    return images[0]


def require_pages(series: Any, path: Path) -> None:
    """Refuse a series that declares more than the file can hold. Tiles that are left out or shared take no room."""
    page = series.keyframe
    segments = zip(page.dataoffsets, page.databytecounts, strict=False)
    written = {offset for offset, count in segments if offset and count}
    spared = len(page.dataoffsets) - len(written)
    share = 1 - spared / max(math.prod(page.chunked), len(page.dataoffsets), 1)
    planes = math.prod(series.shape) // page.size
    if series.is_multifile or len(series.parent.pages) >= planes:
        planes = 1
    bits = min(page.bitspersample) if isinstance(page.bitspersample, tuple) else page.bitspersample
    needed = planes * page.size * share * bits / 8
    require_file_size(series.shape, needed, path.stat().st_size, _PACKING.get(page.compression, BEST_PACKING))
