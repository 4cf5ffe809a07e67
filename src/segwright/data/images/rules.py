"""The rules by which a model's images are read: their channels, the order of those, and their voxel size."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat

from segwright.config import Config
from segwright.data.case import Case
from segwright.data.description import Description
from segwright.data.images.channel_files import find_common_file_names
from segwright.data.images.channel_names import (
    are_different_colours,
    are_different_stains,
    are_same_channels,
    channel_key,
    find_informative_names,
    format_channels,
    match_channels,
)
from segwright.data.images.channel_selection import find_channels, name_colours
from segwright.errors import Faults, InputError, format_shape
from segwright.logs import log
from segwright.volumes.calibration import calibrate
from segwright.volumes.formats.header import ImageHeader, get_header
from segwright.volumes.formats.names import format_name
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

_FORMATS_WITH_NAMED_AXES = ("tiff", "ome_zarr", "hdf5", "n5", "nd2", "lif", "czi", "mrc")
_RETRAIN_REMEDY = "Train it again to use the true voxel size."


class ReadingRules(Config):
    """How the images of one model are read. The rules are stored with the model."""

    version: Literal[1, 2] = 2  # 1 reads a TIFF's values and rows as stored and time as depth, and guesses z spacing
    channel_names: tuple[str, ...] = ()  # from the training files' headers, in the network's order. "" if unnamed
    file_names: tuple[str, ...] = ()  # the channel names in the training cases' file names, such as FLAIR and T1c
    stacks_planes: bool = False  # whether time points and the like are read as slices, since the user set a spacing
    aspect: tuple[PositiveFloat, ...] = ()  # the spacing divided by its minimum, if the files specify no unit
    selected: tuple[NonNegativeInt, ...] = ()  # the training files' channels that the network sees. Empty for all
    selected_from: NonNegativeInt = 0  # the number of channels in those files
    declared_names: tuple[str, ...] = ()  # the network's channels, as dataset.json names them
    requested: tuple[str, ...] = Field(default=(), exclude=True)  # one prediction's setting `channels`
    given_spacing: tuple[float, ...] = Field(default=(), exclude=True)  # and its setting `spacing`

    def count_file_channels(self, channels: int) -> int:
        """Return how many channels a case's files should have, for a network that takes `channels`."""
        return max(channels, self.selected_from, *(int(each) + 1 for each in self.requested if each.isdecimal()))

    def select_channels(self, image: Volume, name: object, colours: Sequence[str] = ()) -> Volume:
        """Return the channels that the network sees, in its order. `colours` name those of a colour picture."""
        names = get_header(image).channel_names
        if self.requested:
            requested = self.channel_names if are_same_channels(self.requested, self.channel_names) else self.requested
            indices = find_channels(requested, [names, self.file_names, colours], image.channels, name)
            return _take_channels(image, indices, ())
        found = find_informative_names(names) if len(names) == image.channels else ()
        wanted = self.channel_names or self.declared_names
        if wanted and all(wanted) and len(found) > len(wanted):
            if set(map(channel_key, wanted)) <= set(map(channel_key, found)):
                return _take_channels(image, find_channels(wanted, [found], image.channels, name), wanted)
            if self.channel_names or not self.selected:
                raise InputError(f"{_describe_mismatch(name, found, wanted)} Pick the channels with --channels.")
        if image.channels == self.selected_from and not (self.channel_names and len(found) == len(wanted)):
            if found:
                message = "%s: the network sees %s, by position alone. If that is wrong, give --channels."
                log.warning(message, name, format_channels([found[index] for index in self.selected]))
            return _take_channels(image, self.selected, ())
        return self.order_channels(image, name)

    def adopt_channel_order(self, other: "ReadingRules") -> "ReadingRules":
        """Return these rules with the channel order of `other`, if both name the same channels."""
        if not are_same_channels(self.channel_names, other.channel_names):
            return self
        return self.model_copy(update={"channel_names": other.channel_names})

    def order_channels(self, image: Volume, name: object) -> Volume:
        """Return the image with its named channels in the network's order. Refuse an image with other channels."""
        found = find_informative_names(get_header(image).channel_names)
        if not len(found) == len(self.channel_names) == image.channels:
            return image
        order = match_channels(found, self.channel_names) or self._match_one_renamed(found, name)
        pairs = zip((found[index] for index in order), self.channel_names, strict=True)
        if any(are_different_colours(*pair) for pair in pairs):
            message = "%s: its channels %s are taken as %s, by position alone. If that is wrong, give --channels."
            log.warning(message, name, format_channels([found[n] for n in order]), format_channels(self.channel_names))
        if order == sorted(order):
            return image
        message = "%s has its channels in another order. They are matched by name to %s."
        log.info(message, name, format_channels(self.channel_names))
        names = tuple(found[index] for index in order)
        return replace(image, voxels=image.array[order], header=replace(image.header, channel_names=names))

    def _match_one_renamed(self, found: Sequence[str], name: object) -> list[int]:
        """Return the channel order if exactly one channel was renamed, which is unambiguous. Otherwise raise."""
        wanted = set(map(channel_key, self.channel_names))
        renamed = [each for each in found if channel_key(each) not in wanted]
        order = match_channels(["" if each in renamed else each for each in found], self.channel_names)
        if order and len(renamed) == 1:
            trained = self.channel_names[order.index(found.index(renamed[0]))]
            if len(found) == 1 or not are_different_stains(renamed[0], trained):
                message = "%s names its channel %s, and the training images name theirs %s. They count as the same."
                log.warning(message, name, renamed[0], trained)
                return order
        raise InputError(
            f"{_describe_mismatch(name, found, self.channel_names)} Give an image of those. If they are the same under "
            "other names, give those to --channels in that order, or rename them in the file."
        )

    def resolve_spacing(self, image: Volume, name: object) -> Volume:
        """Return the image with the voxel size that the model assumes for it. Refuse a time series."""
        image = calibrate(image, self.given_spacing)
        header = get_header(image)
        if self.version > 1:
            if not self.stacks_planes or header.frames > 1:
                _require_slices(header, name)
            return image
        former_affine = getattr(image.header, "former_affine", None)
        if former_affine is not None:
            message = "%s: this model is from a release that reads only NIfTI's sform, so the sform is used. %s"
            log.warning(message, name, _RETRAIN_REMEDY)
            return replace(image, affine=former_affine, unit="mm")
        if header.former_spacing is None:
            return image
        former = Volume.from_spacing(image.voxels, header.former_spacing or None)
        if former.unit == image.unit == "mm" and not np.allclose(former.spacing, image.spacing, atol=0):
            message = "%s has voxels of %s mm, but this model is from a release that reads them as %s mm. %s"
            log.warning(message, name, format_shape(image.spacing), format_shape(former.spacing), _RETRAIN_REMEDY)
        return replace(image, affine=former.affine, unit=former.unit)


CURRENT_RULES = ReadingRules()
VERSION_1_RULES = ReadingRules(version=1)


def choose_reading_rules(
    cases: Sequence[Case], description: Description, faults: Faults, settings: Mapping[str, Any]
) -> ReadingRules:
    """Return the rules for a new model, from its cases' headers and the settings `spacing` and `channels`."""
    has_spacing = bool(settings.get("spacing"))
    file_names = find_common_file_names(case.images for case in cases)
    declared = description.channel_names
    select = partial(_find_selected, settings.get("channels") or (), [declared, file_names])
    selected, count = select(cases[0].images) if cases else ((), 0)
    names = {}
    headers = []
    for paths in sorted({case.images for case in cases}):
        if format_name(paths[0]) not in _FORMATS_WITH_NAMED_AXES:
            continue
        volumes = list(map(read, paths))
        headers.append(get_header(volumes[0]))
        with faults.collect():
            if not has_spacing or headers[-1].frames > 1:
                _require_slices(headers[-1], paths[0])
            found = find_informative_names(join_channel_names(volumes))
            if selected and found:
                found = tuple(found[index] for index in select(paths)[0])
            names[paths[0]] = found if any(found) else ()
    if selected and len(declared) == count:
        declared = tuple(declared[index] for index in selected)
    aspects = Counter(header.aspect for header in headers if header.aspect)
    return ReadingRules(
        channel_names=_choose_channel_names(names, declared, faults),
        file_names=file_names,
        selected=selected,
        selected_from=count,
        declared_names=find_informative_names(declared),
        stacks_planes=has_spacing and any(header.plane_kind for header in headers),
        aspect=max(aspects, key=aspects.__getitem__, default=()),
    )


def _find_selected(
    wanted: Sequence[str], namings: Sequence[Sequence[str]], paths: Sequence[Path]
) -> tuple[tuple[int, ...], int]:
    """Return the indices of the wanted channels in a case's files, and the number of all. Alpha does not count."""
    if not wanted:
        return (), 0
    volumes = list(map(read, paths))
    image = volumes[0]
    palette = get_header(image).palette
    colours = name_colours(image) if len(volumes) == 1 and (image.channels > 2 or palette is not None) else ()
    count = len(colours) or sum(volume.channels for volume in volumes)
    return find_channels(wanted, [join_channel_names(volumes), *namings, colours], count, paths[0]), count


def _take_channels(image: Volume, indices: Sequence[int], names: tuple[str, ...]) -> Volume:
    header = replace(image.header, channel_names=names) if isinstance(image.header, ImageHeader) else image.header
    return replace(image, voxels=image.array[list(indices)], header=header)


def join_channel_names(volumes: Sequence[Volume]) -> tuple[str, ...]:
    """Return the name of each channel in a case's files, or "" for an unnamed channel."""
    return tuple(name for volume in volumes for name in get_header(volume).channel_names or [""] * volume.channels)


def _choose_channel_names(
    names: Mapping[Path, tuple[str, ...]], declared: Sequence[str], faults: Faults
) -> tuple[str, ...]:
    """Return the most common names, in dataset.json's order. A case with other names is reported as an error."""
    counts = Counter(filter(None, names.values()))
    if not counts:
        return ()
    common = max(counts, key=lambda found: (all(found), counts[found]))
    comparable = [path for path in names if len(names[path]) == len(common)]
    mismatched = [path for path in comparable if not match_channels(names[path], common)]
    if mismatched and len(common) in (1, len(declared)):
        usual = next(path for path in names if names[path] == common)
        message = "%s names its channel(s) %s, and %s names them %s. They are taken to be the same, in that order."
        level = logging.INFO if declared else logging.WARNING
        log.log(level, message, mismatched[0], format_channels(names[mismatched[0]]), usual, format_channels(common))
        return ()
    faults.extend(
        f"{_describe_mismatch(path, names[path], common)} If they are the same under other names, rename them in the "
        "file, or list channel_names in a dataset.json, which pairs such channels in their stored order."
        for path in mismatched
    )
    return find_informative_names(declared) if are_same_channels(declared, common) else common


def _describe_mismatch(name: object, found: Sequence[str], wanted: Sequence[str]) -> str:
    return f"{name}: has the channels {format_channels(found)}, but the training images have {format_channels(wanted)}."


def _require_slices(header: ImageHeader, name: object) -> None:
    if header.frames > 1:
        raise InputError(f"{name}: is a time series of volumes. Save each time point as a file of its own.")
    if header.plane_kind:
        raise InputError(
            f"{name}: its planes are {header.plane_kind}, not the slices of a volume. Save each as a 2D image of "
            "its own (in Fiji: File > Save As > Image Sequence). If they are slices, name that axis z (in Fiji: "
            "Image > Properties), or train with their voxel size: --set spacing=Z,Y,X."
        )
