"""Choosing a TIFF's image, among its series or by its OME-XML, and checking that the file is large enough for it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring, tostring

import tifffile

from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.formats.guards import CUT_SHORT, MAX_GZIP_RATIO, MAX_LZW_RATIO, MAX_RATIO, require_file_size
from segwright.volumes.formats.names import choose_image

_PREVIEW = re.compile("thumbnail|preview|overview|macro|label", re.IGNORECASE)
_MAX_RATIOS = {1: 1, 5: MAX_LZW_RATIO, 8: MAX_GZIP_RATIO, 32773: 64, 32946: MAX_GZIP_RATIO}
"""The maximum compression ratio, by the Compression tag: none, LZW, deflate, PackBits and deflate again."""
_MIN_BYTES_PER_PLANE = 16  # a TIFF directory takes more


@dataclass(frozen=True)
class ImageSummary:
    """The size and name of one of a file's images. `is_preview` if it is marked as a reduced copy or a mask."""

    height: int
    width: int
    name: str = ""
    is_preview: bool = False

    def is_preview_of(self, other: "ImageSummary") -> bool:
        """Return whether this image is a thumbnail of `other`, a level of its pyramid, or a photo of its slide."""
        if self.is_preview and not other.is_preview:
            return True
        if 2 * self.height * self.width > other.height * other.width:
            return False
        is_alike = abs(self.height - self.width * other.height / other.width) <= 1.5
        return is_alike or bool(_PREVIEW.search(self.name))


def list_main_images(summaries: Sequence[ImageSummary]) -> list[int]:
    """Return the indices of the images that are not previews."""
    largest = max(summaries, key=lambda summary: (not summary.is_preview, summary.height * summary.width))
    return [index for index, summary in enumerate(summaries) if not summary.is_preview_of(largest)]


def choose_main_image(summaries: Sequence[ImageSummary], path: Path) -> int:
    """Return the index of the first image that is not a preview. Warn if there are more such images."""
    images = list_main_images(summaries)
    if len(images) > 1:
        message = "%s holds %d more image(s). Only the first is read. Split it: bfconvert FILE NEW_%%s.ome.tif"
        log.warning(message, path, len(images) - 1)
    return images[0]


def require_pages(series: Any, path: Path) -> None:
    """Refuse a series that declares more than the file can hold. Tiles that are left out or shared take no room."""
    page = series.keyframe
    segments = zip(page.dataoffsets, page.databytecounts, strict=False)
    written = {offset for offset, count in segments if offset and count}
    omitted = len(page.dataoffsets) - len(written)
    written_fraction = 1 - omitted / max(math.prod(page.chunked), len(page.dataoffsets), 1)
    planes = math.prod(series.shape) // page.size
    if series.is_multifile or len(series.parent.pages) >= planes:
        planes = 1
    bits = min(page.bitspersample) if isinstance(page.bitspersample, tuple) else page.bitspersample
    needed = planes * page.size * written_fraction * bits / 8
    require_file_size(series.shape, needed, path.stat().st_size, _MAX_RATIOS.get(page.compression, MAX_RATIO))


@dataclass(frozen=True)
class OmeImage:
    """One Image element of an OME-XML document."""

    xml: str  # a document with this image alone, so that tifffile opens no other image's files
    pixels: Element
    files: list[Path]  # the other files that contain the image's planes or XML


def find_ome_image(path: Path, xml: str | None, number: int | None = None) -> OmeImage | None:
    """Return the image with that number, from 1, or else the first, among those whose planes lie in this file."""
    if not xml:
        return None
    root, files, images = _list_ome_images(path, xml)
    if not images:
        return None
    chosen = images[choose_image(path, number, len(images))]
    root[:] = [part for part in root if part is chosen or part.tag.endswith("StructuredAnnotations")]
    pixels = chosen.findall("{*}Pixels")[0]
    files += sorted({path.parent / link.get("FileName", "") for link in pixels.findall("{*}TiffData/{*}UUID")})
    _require_planes(pixels, [path, *files])
    return OmeImage(tostring(root, "unicode"), pixels, files)


def count_ome_images(path: Path, xml: str | None) -> int:
    """Return the number of images whose planes lie in this file, without previews."""
    return max(len(_list_ome_images(path, xml)[2]), 1) if xml else 1


def _list_ome_images(path: Path, xml: str) -> tuple[Element, list[Path], list[Element]]:
    """Return the document, any other file that holds it, and this file's images. It may describe other files' too."""
    root = fromstring(xml)
    uuid = root.get("UUID")
    files = []
    pointer = root.find("{*}BinaryOnly")
    if pointer is not None:
        files.append(path.parent / pointer.get("MetadataFile", ""))
        if not files[0].is_file():
            message = "%s keeps its axes and voxel size in %s, which is missing. Its pages are read as slices."
            log.warning(message, path, files[0].name)
            return root, [], []
        if files[0].suffix.lower() in (".ome", ".xml"):
            root = fromstring(files[0].read_bytes())
        else:
            with tifffile.TiffFile(files[0]) as tiff:
                root = fromstring(tiff.ome_metadata or "")
    _unlink_local_planes(root, path, uuid)
    images = root.findall("{*}Image[{*}Pixels]")
    stored = [image for image in images if image.find("{*}Pixels/{*}TiffData") is not None]
    local = [image for image in stored if any(data.find("{*}UUID") is None for data in image.findall(".//{*}TiffData"))]
    if stored and not local:
        raise InputError("its OME metadata describe only other files. Give it back its name, or export it again.")
    local = local or images
    root.set("UUID", uuid or "this file")
    return root, files, [local[index] for index in list_main_images(list(map(_summarise, local)))] if local else []


def _unlink_local_planes(root: Element, path: Path, uuid: str | None) -> None:
    """Remove the links to this file, identified by its UUID, else by its name, else by being the only file."""
    links = [(data, link) for data in root.findall(".//{*}TiffData") for link in data.findall("{*}UUID")]
    by_uuid = [(data, link) for data, link in links if uuid and (link.text or "").strip() == uuid]
    by_name = [(data, link) for data, link in links if link.get("FileName", "").lower() == path.name.lower()]
    is_only_file = len({link.get("FileName") for _, link in links}) == 1
    for data, link in by_uuid or by_name or (links if is_only_file else []):
        data.remove(link)


def _summarise(image: Element) -> ImageSummary:
    pixels = image.findall("{*}Pixels")[0]
    return ImageSummary(int(pixels.attrib["SizeY"]), int(pixels.attrib["SizeX"]), image.get("Name", ""))


def _require_planes(pixels: Element, files: list[Path]) -> None:
    """Refuse a count of planes that the files cannot hold, since tifffile would first make a list of that length."""
    for file in files:
        if not file.is_file():
            raise InputError(f"lacks some of its pages, which lie in {file.name}. Put that file beside it.")
    counts = [int(data.get("PlaneCount", data.get("NumPlanes", 0))) for data in pixels.findall("{*}TiffData")]
    counts.append(math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT"))
    size = sum(file.stat().st_size for file in files)
    if max(counts) * _MIN_BYTES_PER_PLANE > size:
        raise InputError(f"declares {max(counts):,} planes, but its {size:,} bytes cannot hold them. {CUT_SHORT}")
