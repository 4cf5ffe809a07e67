"""Parsing an OME-TIFF's XML for the image that the file holds."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from segwright.errors import InputError
from segwright.volumes.formats.scales import Scale
from segwright.volumes.formats.tiff_series import ImageSummary, choose_main_image

_LEAST_BYTES_A_PLANE = 16  # a TIFF directory takes more
_UNEVEN = 0.5  # of the usual step. A stage is a little off at each plane
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OmeImage:
    """One Image element."""

    xml: str
    """A document with this image alone, so that tifffile opens no file of another."""
    pixels: Element
    files: list[Path]
    """The other files that hold its planes or its XML."""

    @property
    def channel_names(self) -> tuple[str, ...]:
        return tuple(channel.get("Name", "") for channel in self.pixels.findall("{*}Channel"))

    def physical_size(self, axis: str) -> Scale:
        """Return the scale along `X`, `Y` or `Z`."""
        size = float(self.pixels.get(f"PhysicalSize{axis}") or 0)
        return Scale(size, self.pixels.get(f"PhysicalSize{axis}Unit", "um"))

    def measure_step(self, axis: str, name: object) -> Scale:
        """Return the step between the PositionZ of the planes along Z or T, if they have one."""
        heights: dict[int, float] = {}
        for plane in self.pixels.findall("{*}Plane"):
            unit = Scale(1, plane.get("PositionZUnit", "")).mm
            height = unit * float(plane.get("PositionZ") or "nan")
            if unit and math.isfinite(height):
                heights.setdefault(int(plane.get(f"The{axis}", 0)), height)
        if axis != "Z" and (len(heights) < 4 or float(self.pixels.get("TimeIncrement") or 0)):  # a drifting focus
            return Scale()
        indices = sorted(heights)
        steps = np.diff([heights[index] for index in indices]) / np.diff(indices)
        usual = np.median(steps) if len(steps) else 0
        if usual and np.abs(steps / usual - 1).max() <= _UNEVEN:
            return Scale(abs(float(steps.mean())), "mm")
        if usual and axis == "Z":
            log.warning(
                "%s: by their PositionZ, its planes lie from %.3g to %.3g um apart. They are stacked evenly.",
                name,
                1e3 * np.abs(steps).min(),
                1e3 * np.abs(steps).max(),
            )
        return Scale()


def find_ome_image(path: Path, xml: str | None) -> OmeImage | None:
    """Return the image whose planes lie in this file. Each file of an acquisition may describe all its images."""
    if not xml:
        return None
    root = ElementTree.fromstring(xml)
    uuid = root.get("UUID")
    files = []
    pointer = root.find("{*}BinaryOnly")
    if pointer is not None:
        files.append(path.parent / pointer.get("MetadataFile", ""))
        if not files[0].is_file():
            log.warning(
                "%s keeps its axes and voxel size in %s, which is missing. Its pages are read as slices.",
                path,
                files[0].name,
            )
            return None
        root = ElementTree.fromstring(_read_xml(files[0]))
    images = [image for image in root.findall("{*}Image") if image.find("{*}Pixels/{*}TiffData") is not None]
    _unlink_local_planes(root, path, uuid)
    local = [image for image in images if any(data.find("{*}UUID") is None for data in image.findall(".//{*}TiffData"))]
    if not local:
        if images:
            raise InputError("its OME metadata describe only other files. Give it back its name, or export it again.")
        local = root.findall("{*}Image")
    local = [image for image in local if image.find("{*}Pixels") is not None]
    if not local:
        return None
    chosen = local[choose_main_image([_summarise(image) for image in local], path)]
    root[:] = [part for part in root if part is chosen or part.tag.endswith("StructuredAnnotations")]
    root.set("UUID", uuid or "this file")
    pixels = chosen.findall("{*}Pixels")[0]
    files += sorted({path.parent / link.get("FileName", "") for link in pixels.findall("{*}TiffData/{*}UUID")})
    _require_planes(pixels, [path, *files])
    return OmeImage(ElementTree.tostring(root, "unicode"), pixels, files)


def _read_xml(file: Path) -> str | bytes:
    if file.suffix.lower() in (".ome", ".xml"):
        return file.read_bytes()
    with tifffile.TiffFile(file) as tiff:
        return tiff.ome_metadata or ""


def _unlink_local_planes(root: Element, path: Path, uuid: str | None) -> None:
    """Remove the links to this file. It is known by its UUID, else by its name, else as the only one."""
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
    counts = [math.prod(int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT")]
    for data in pixels.findall("{*}TiffData"):
        counts.append(int(data.get("PlaneCount", data.get("NumPlanes", 0))))
    size = sum(file.stat().st_size for file in files)
    if max(counts) * _LEAST_BYTES_A_PLANE > size:
        raise InputError(
            f"declares {max(counts):,} planes, but its {size:,} bytes cannot hold them. It is cut short, or its "
            "header is damaged. Copy or export it again."
        )
