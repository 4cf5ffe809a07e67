"""Nikon's ND2, read by the nd2 library. Each stage position is an image."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from segwright.errors import InputError, require_extra
from segwright.volumes.base import BaseVolume
from segwright.volumes.box import Array, Box
from segwright.volumes.formats.guards import CUT_SHORT
from segwright.volumes.formats.header import Scale
from segwright.volumes.formats.names import BIO_FORMATS, choose_image, container, image_number
from segwright.volumes.formats.planes import PlanarImage, Planes, check_plane_count


def read(path: Path, *, label: bool) -> BaseVolume:
    """Return the stage position that the path names, or else the first."""
    source = container(path)
    with _open(source) as file:
        if file.is_legacy or file.attributes.compressionType == "lossy":
            raise InputError(f"is an ND2 file with JPEG 2000 compression, which Segwright does not read. {BIO_FORMATS}")
        loops = {axis: length for axis, length in file.sizes.items() if axis not in "CYXS"}
        position = choose_image(source, image_number(path), loops.get("P", 1))
        attributes = file.attributes
        check_plane_count(source, attributes.sequenceCount, math.prod(loops.values()))
        channels = file.metadata.channels
        scales = {"T": _measure_interval(file, loops, position)}
        if channels:
            volume = channels[0].volume
            steps = zip("XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True)
            scales |= {axis: Scale(size, "um") for axis, size, is_stated in steps if is_stated}
        sizes = {
            "T": loops.get("T", 1),
            "Z": loops.get("Z", 1),
            "C": attributes.channelCount or 1,
            "Y": attributes.heightPx,
            "X": attributes.widthPx,
            "S": 3 if file.is_rgb else file.components_per_channel,
            "steps of a custom loop": math.prod(length for axis, length in loops.items() if axis not in "TZP"),
        }
        names = [channel.channel.name for channel in channels or ()]
        tile = {axis: sizes[axis] for axis in "YX"} if attributes.compressionType == "lossless" else {}
        image = PlanarImage(partial(_read_planes, source, loops, position), file.dtype, sizes, scales, names, tile)
    return image.make_volume(path, label=label)


def count_images(path: Path) -> int:
    """Return the number of stage positions."""
    with _open(path) as file:
        return file.sizes.get("P", 1)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    require_extra("nd2", "An ND2 file", "nd2")
    import nd2

    try:
        with nd2.ND2File(path) as file:
            yield file
    except ValueError as error:
        if "ChunkMap" in str(error):
            raise InputError(f"lacks the list of planes with which an ND2 file ends. {CUT_SHORT}") from error
        raise


def _frame_index(loops: Mapping[str, int], position: int, time: int, depth: int) -> int:
    """Return a plane's place in the order of acquisition. `loops` has the length of each loop, the outermost first."""
    index = 0
    for axis, length in loops.items():
        index = index * length + {"P": position, "T": time, "Z": depth}.get(axis, 0)
    return index


def _measure_interval(file: Any, loops: Mapping[str, int], position: int) -> Scale:
    """Return the mean time between frames by their time stamps, since a microscope may lag behind its set period."""
    steps = loops.get("T", 1) - 1
    ends = [_frame_index(loops, position, time, 0) for time in (0, steps)]
    if not steps or ends[1] >= file.attributes.sequenceCount:
        return Scale()
    try:
        times = [file.frame_metadata(index).channels[0].time.relativeTimeMs for index in ends]
    except IndexError:  # the file has no time stamps
        return Scale()
    return Scale((times[1] - times[0]) / steps, "ms")


def _read_planes(path: Path, loops: Mapping[str, int], position: int, planes: Planes, box: Box) -> Iterator[Array]:
    with _open(path) as file:
        shape = (-1, file.attributes.heightPx, file.attributes.widthPx, file.components_per_channel)
        colours = slice(2, None, -1) if file.is_rgb else slice(None)  # stored as blue, green, red
        for time, depth in planes:
            index = _frame_index(loops, position, time, depth)
            is_stored = index < file.attributes.sequenceCount
            frame = file.read_frame(index) if is_stored else np.zeros_like(file.read_frame(0))
            yield frame.reshape(shape)[:, *box.slices, colours].copy()  # the frame maps the file, which will be closed
