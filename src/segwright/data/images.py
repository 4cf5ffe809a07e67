"""The image of a case: its files joined as channels, less whatever carries no information."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segwright.data.grids import can_resample, match_grid, resampled, same_grid
from segwright.data.reading import LATEST, Reading, joined_channel_names
from segwright.errors import InputError
from segwright.volumes.box import Array, Box
from segwright.volumes.formats import read
from segwright.volumes.formats.colours import decoded
from segwright.volumes.formats.header import ImageHeader, header_of
from segwright.volumes.formats.upright import inverse, turned_volume
from segwright.volumes.volume import Volume

TRUST_GRID = "train with --set trust_grid=true"
log = logging.getLogger(__name__)


def read_image(
    paths: Sequence[Path],
    *,
    trust_grid: bool = False,
    channels: int = 0,
    box: Box | None = None,
    reading: Reading = LATEST,
) -> Volume:
    """`channels` is the number that a model takes, if one is waiting for the image. `box` is for files of one shape."""
    opened = [read(path) for path in paths]
    return image_of(opened, paths, trust_grid=trust_grid, channels=channels, box=box, reading=reading)


def image_of(
    opened: Sequence[Volume],
    paths: Sequence[Path],
    *,
    trust_grid: bool,
    channels: int,
    box: Box | None,
    reading: Reading,
) -> Volume:
    """As `read_image`, for files that are open already, so that many boxes cost one reading of their headers."""
    files = [
        _cleaned(_part_of(volume, box, reading), path, channels, reading, just_read=True)
        for volume, path in zip(opened, paths, strict=True)
    ]
    image = files[0] if len(files) == 1 else _joined(files, paths, trust_grid=trust_grid)
    return reading.in_channel_order(image, paths[0])


def cleaned(volume: Volume, name: object, channels: int = 0, reading: Reading = LATEST) -> Volume:
    """Return a volume from the user as `read_image` would give it. The volume itself is not changed."""
    return reading.in_channel_order(_cleaned(volume, name, channels, reading, just_read=False), name)


def as_channels(volumes: Sequence[Volume], channels: int, reading: Reading, *, trust_grid: bool) -> Volume:
    """Return several volumes from the user as `read_image` would give their files."""
    names = [f"Image {index} of the list" for index in range(len(volumes))]
    parts = [
        _cleaned(volume, name, channels, reading, just_read=False) for volume, name in zip(volumes, names, strict=True)
    ]
    return reading.in_channel_order(_joined(parts, names, trust_grid=trust_grid), names[0])


def _part_of(volume: Volume, box: Box | None, reading: Reading) -> Volume:
    """Return the file's part in the box. For version 1, a whole TIFF or PNG has its rows as they are stored."""
    header = header_of(volume)
    if reading.version > 1 or box is not None or header.turn == 1 or not header.turn_is_disputed:
        return volume.cropped(box)
    stored = turned_volume(volume, inverse(header.turn))
    return replace(stored, header=replace(stored.header, turn=1))


def _joined(files: Sequence[Volume], paths: Sequence[object], *, trust_grid: bool) -> Volume:
    """Return the files as the channels of one image, on the grid of the first."""
    first, *others = files
    rest = []
    for volume, path in zip(others, paths[1:], strict=True):
        differs = can_resample(volume, first) and not same_grid(volume, first)
        if differs and not (trust_grid and volume.shape == first.shape):
            log.warning("%s is on another grid than %s, and is resampled to it by their headers.", path, paths[0])
            rest.append(resampled(volume, first, (path, paths[0]), labels=False))
        else:
            if differs:
                log.warning("The channel files of %s have different headers. They are paired voxel by voxel.", paths[0])
            rest.append(match_grid(volume, first, (path, paths[0]), trust_grid=None))
    if isinstance(first.header, ImageHeader):
        first = replace(first, header=replace(first.header, channel_names=joined_channel_names(files)))
    return first.holding(np.concatenate([volume.array for volume in (first, *rest)]))


def _cleaned(volume: Volume, name: object, channels: int, reading: Reading, *, just_read: bool) -> Volume:
    """Return it decoded, with non-finite values filled, and an opaque alpha dropped unless it makes up `channels`.

    A volume that was `just_read` is nobody else's, and may be changed in place.
    """
    volume = _decoded(volume, name, reading)
    array = volume.array
    rest = array if len(array) == channels else without_opaque_alpha(array)
    if len(rest) < len(array):
        log.info("%s has an opaque alpha channel, which is dropped.", name)
        array = rest
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        log.warning("%s holds NaN or infinite values. They are read as the lowest value of their channel.", name)
        array = array if just_read and array.flags.writeable else array.copy()
        for channel, ok in zip(array, finite, strict=True):
            np.copyto(channel, channel.min(where=ok, initial=np.inf) if ok.any() else 0, where=~ok)
    return volume.holding(array)


def _decoded(volume: Volume, name: object, reading: Reading) -> Volume:
    """Return the intensities or colours that the stored values stand for, with a header that says so."""
    header = header_of(volume)
    if header.encoding == "plain" and header.palette is None:
        return volume
    array = volume.array
    if reading.version > 1 or header.encoding == "plain":
        array = decoded(array, header, name)
    else:
        log.warning(
            "%s is a %s image. This model was trained on values as files store them, and is given those.",
            *(name, header.encoding),
        )
    return replace(volume, voxels=array, header=replace(header, encoding="plain", palette=None))


def without_opaque_alpha(array: Array) -> Array:
    is_alpha = len(array) in (2, 4) and array.dtype.kind == "u" and (array[-1] == np.iinfo(array.dtype).max).all()
    return array[:-1] if is_alpha else array


def is_grey(array: Array) -> bool:
    """A grey picture that was saved in colour."""
    return len(array) == 3 and np.array_equal(array[0], array[1]) and np.array_equal(array[0], array[2])


def with_channels(image: Volume, channels: int, name: object) -> Volume:
    if channels == 1 and is_grey(image.array):
        return image.holding(image.array[:1])
    if image.channels != channels:
        raise InputError(
            f"{name}: has {image.channels} channel(s), but the model takes {channels}. Give the same channels as in "
            "training, in one file or as NAME_0000, NAME_0001, ..."
        )
    return image
