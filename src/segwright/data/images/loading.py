"""Read a case's image: decode its files, drop what carries no information, and join them as channels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segwright.data.images.channel_selection import name_colours
from segwright.data.images.grids import can_resample, match_grid, resample_to_grid, same_grid
from segwright.data.images.rules import CURRENT_RULES, ReadingRules, join_channel_names
from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.box import Array, Box
from segwright.volumes.calibration import calibrate
from segwright.volumes.formats.header import ImageHeader, decode_colours, get_header
from segwright.volumes.formats.orientation_tag import invert_orientation, orient_volume
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume


def read_image(
    paths: Sequence[Path],
    *,
    trust_grid: bool = False,
    channels: int = 0,
    box: Box | None = None,
    reading: ReadingRules = CURRENT_RULES,
    opened: Sequence[Volume] = (),
) -> Volume:
    """Return the image in a case's files, with one or more channels from each, on the grid of the first file.

    `channels` is the model's channel count, or 0. `box` needs files of equal shape. `opened` avoids reopening them.
    """
    crops = (crop_upright(volume, box, reading) for volume in opened or list(map(read, paths)))
    volumes = [_clean(crop, path, channels, reading, in_place=True) for crop, path in zip(crops, paths, strict=True)]
    return _select(_join(volumes, paths, trust_grid), paths[0], reading)


def join_volumes(volumes: Sequence[Volume], channels: int, reading: ReadingRules, *, trust_grid: bool) -> Volume:
    """Join volumes into one image, as `read_image` joins files. The volumes are left unchanged."""
    names = [f"Image {index} of the list" for index in range(len(volumes))] if len(volumes) > 1 else ["The volume"]
    volumes = [_clean(volume, name, channels, reading) for volume, name in zip(volumes, names, strict=True)]
    return _select(_join(volumes, names, trust_grid), names[0], reading)


def _select(image: Volume, name: object, reading: ReadingRules) -> Volume:
    return calibrate(reading.select_channels(image, name, name_colours(image)), reading.given_spacing)


def drop_opaque_alpha(array: Array) -> Array:
    """Return a channels-first image without its alpha channel, if the alpha is opaque everywhere."""
    is_alpha = len(array) in (2, 4) and array.dtype.kind == "u" and (array[-1] == np.iinfo(array.dtype).max).all()
    return array[:-1] if is_alpha else array


def is_grey(array: Array) -> bool:
    """Return whether a channels-first array is a greyscale image that was saved as RGB."""
    return len(array) == 3 and np.array_equal(array[0], array[1]) and np.array_equal(array[0], array[2])


def match_channel_count(image: Volume, channels: int, name: object) -> Volume:
    """Return the image with a model's number of channels. The only conversion is from grey RGB to one channel."""
    if channels == 1 and is_grey(image.array):
        return image.holding(image.array[:1])
    if image.channels != channels:
        remedy = "Give the same channels as in training, in one file or as NAME_0000, NAME_0001, ..."
        if image.channels > channels:
            remedy = f"Pick {channels} with --channels, by name or by number from 0."
        raise InputError(f"{name}: has {image.channels} channel(s), but the model takes {channels}. {remedy}")
    return image


def crop_upright(volume: Volume, box: Box | None, reading: ReadingRules) -> Volume:
    """Return a box of the volume, or all of it, turned as the rules read its Orientation tag."""
    header = get_header(volume)
    if reading.version > 1 or box is not None or header.orientation == 1 or not header.viewers_ignore_orientation:
        return volume.cropped(box)
    # Version 1 ignores a whole TIFF's or PNG's Orientation tag.
    stored = orient_volume(volume, invert_orientation(header.orientation))
    return replace(stored, header=replace(stored.header, orientation=1))


def _clean(volume: Volume, name: object, channels: int, reading: ReadingRules, *, in_place: bool = False) -> Volume:
    """Return the volume decoded and finite. An opaque alpha channel is dropped, unless `channels` includes it."""
    header = get_header(volume)
    array = volume.array
    if header.encoding != "plain" or header.palette is not None:
        if reading.version > 1 or header.encoding == "plain":
            array = decode_colours(array, header, name)
        else:
            message = "%s is a %s image. This model was trained on values as files store them, and is given those."
            log.warning(message, name, header.encoding)
        volume = replace(volume, voxels=array, header=replace(header, encoding="plain", palette=None))
    is_selected = bool(reading.selected or reading.requested)
    may_have_alpha = bool(name_colours(volume)) if is_selected else not header.channel_names
    if may_have_alpha and len(array) != channels and len(drop_opaque_alpha(array)) < len(array):
        log.info("%s has an opaque alpha channel, which is dropped.", name)
        array = array[:-1]
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        log.warning("%s holds NaN or infinite values. They are read as the lowest value of their channel.", name)
        if not (in_place and array.flags.writeable):
            array = array.copy()
        for channel in array:
            is_finite = np.isfinite(channel)
            lowest = channel.min(where=is_finite, initial=np.inf) if is_finite.any() else 0
            np.copyto(channel, lowest, where=~is_finite)
    return volume.holding(array)


def _join(volumes: Sequence[Volume], names: Sequence[object], trust_grid: bool) -> Volume:
    first = volumes[0]
    if len(volumes) == 1:
        return first
    arrays = [first.array]
    for volume, name in zip(volumes[1:], names[1:], strict=True):
        differs = can_resample(volume, first) and not same_grid(volume, first)
        if differs and not (trust_grid and volume.shape == first.shape):
            log.warning("%s is on another grid than %s, and is resampled to it by their headers.", name, names[0])
            arrays.append(resample_to_grid(volume, first, (name, names[0]), labels=False).array)
            continue
        if differs:
            log.warning("The channel files of %s have different headers. They are paired voxel by voxel.", names[0])
        arrays.append(match_grid(volume, first, (name, names[0]), trust_grid=None).array)
    if isinstance(first.header, ImageHeader):
        first = replace(first, header=replace(first.header, channel_names=join_channel_names(volumes)))
    return first.holding(np.concatenate(arrays))
