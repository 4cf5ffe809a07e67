"""Leica's LIF, opened by liffile. Each series is an image, and so is each tile of a mosaic that was not merged."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from segwright.errors import InputError, require_extra
from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Array, Box
from segwright.volumes.formats.guards import CUT_SHORT
from segwright.volumes.formats.header import Scale
from segwright.volumes.formats.names import BIO_FORMATS, choose_image, container, image_number
from segwright.volumes.formats.planes import PlanarImage, Planes

_AXES = {1: "X", 2: "Y", 3: "Z", 4: "T", 5: "wavelengths", 6: "angles", 9: "excitation wavelengths", 10: "M"}
"""The axes by their DimID. M counts a mosaic's tiles."""
_RGB_TAGS = ["1", "2", "3"]
_DESCRIPTION = "Data/Image/ImageDescription"
_CAMERA_CHANNELS = "Data/Image/Attachment/ATLCameraSettingDefinition/*/WideFieldChannelInfo"


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the series or tile that the path names, or else the first."""
    source = container(path)
    with _open(source) as file:
        images = _list_images(file)
        element, tile = images[choose_image(source, image_number(path), len(images))]
        block = file.memory_blocks.get(element.findall("Memory")[0].get("MemoryBlockID"))
    axes = _list_axes(element)
    if "X" not in axes or "Y" not in axes:
        raise InputError(f"is a line scan or an xz scan, with no xy planes. {BIO_FORMATS}")
    sizes = {name: int(axis.attrib["NumberOfElements"]) for name, axis in axes.items()}
    strides = {name: int(axis.attrib["BytesInc"]) for name, axis in axes.items()}
    channels = _list_channels(element)
    dtype = _find_dtype(channels)
    starts = [int(channel.attrib["BytesInc"]) + tile * strides.get("M", 0) for channel in channels]
    sizes |= {"C": len(channels), "M": 1}
    end = max(starts) + sum((sizes[name] - 1) * stride for name, stride in strides.items()) + dtype.itemsize
    if block is None or end > min(block.size, source.stat().st_size - block.offset):
        raise InputError(f"lacks some of the pixels of {element.get('Name')}. {CUT_SHORT}")
    scales = {  # a length runs from the centre of the first pixel to that of the last
        name: Scale(float(axis.get("Length") or 0) / (sizes[name] - 1), axis.get("Unit", ""))
        for name, axis in axes.items()
        if sizes[name] > 1
    }
    reader = partial(_read_planes, source, dtype, [block.offset + start for start in starts], strides)
    return PlanarImage(reader, dtype, sizes, scales, _name_channels(element, channels)).make_volume(path, label=label)


def count_images(path: Path) -> int:
    """Return the number of series, with each tile as one."""
    with _open(path) as file:
        return len(_list_images(file))


def _open(path: Path) -> Any:
    require_extra("lif", "A LIF file", "liffile")
    import liffile

    return liffile.LifFile(path)


def _list_images(file: Any) -> list[tuple[Element, int]]:
    """Return each image's element and tile. Before 2026.10.3, liffile's own list drops series that share a name."""
    images = []
    for element in file.xml_element.iter("Element"):
        axes = _list_axes(element)
        if axes:
            tiles = int(axes["M"].attrib["NumberOfElements"]) if "M" in axes else 1
            if tiles > file.filehandle.seek(0, 2):
                raise InputError(f"declares {tiles:,} tiles. {CUT_SHORT}")
            images += [(element, tile) for tile in range(tiles)]
    if not images:
        raise InputError("holds no images. Save the project again in LAS X, with its series.")
    return images


def _list_axes(element: Element) -> dict[str, Element]:
    axes = element.findall(f"{_DESCRIPTION}/Dimensions/DimensionDescription")
    return {_AXES.get(int(axis.attrib["DimID"]), f"steps along axis {axis.get('DimID')}"): axis for axis in axes}


def _list_channels(element: Element) -> list[Element]:
    """Return the channels in their stored order, or a camera's colours as red, green, blue."""
    channels = element.findall(f"{_DESCRIPTION}/Channels/ChannelDescription")
    is_rgb = sorted(channel.get("ChannelTag", "") for channel in channels) == _RGB_TAGS
    return sorted(channels, key=lambda channel: int(channel.attrib["ChannelTag" if is_rgb else "BytesInc"]))


def _find_dtype(channels: Sequence[Element]) -> np.dtype[Any]:
    types = set()
    for channel in channels:
        size = np.min_scalar_type(2 ** min(int(channel.attrib["Resolution"]), 64) - 1).itemsize
        types.add(np.dtype(f"<{'f' if channel.get('DataType') == '1' else 'u'}{size}"))
    if len(types) != 1:
        raise InputError("its channels differ in bit depth. Export it with one depth for all channels.")
    return types.pop()


def _name_channels(element: Element, channels: Sequence[Element]) -> list[str]:
    """Return the names of a camera's channels, if their lookup tables show that they are the image's, or the dyes."""
    settings = element.findall(_CAMERA_CHANNELS)[: len(channels)]
    if [setting.get("LUT") for setting in settings] == [channel.get("LUTName") for channel in channels]:
        return [setting.get("UserDefName", "") for setting in settings]
    return [channel.findtext("ChannelProperty[Key='DyeName']/Value", "").removeprefix("Leica/") for channel in channels]


def _read_planes(
    path: Path, dtype: np.dtype[Any], starts: Sequence[int], strides: Mapping[str, int], planes: Planes, box: Box
) -> Iterator[Array]:
    """Yield boxes by the header's strides, which also cover padded rows and interleaved colours."""
    steps = (strides["Y"], strides["X"])
    for time, depth in planes:
        mapped = np.memmap(path, mode="r")  # anew for each plane, so that the file's pages do not stay resident
        corner = zip("TZYX", (time, depth, *box.start), strict=True)
        offset = sum(index * strides.get(axis, 0) for axis, index in corner)
        yield np.stack([np.ndarray(box.shape, dtype, mapped, start + offset, steps) for start in starts])[..., None]
