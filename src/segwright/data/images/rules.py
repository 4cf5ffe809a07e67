"""The rules by which a model's images are read: the order of their channels and their voxel size."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from segwright.config import Config
from segwright.data.case import Case
from segwright.data.description import Description
from segwright.data.images.channel_files import find_common_file_names
from segwright.data.images.channel_names import (
    are_different_stains,
    are_same_channels,
    channel_key,
    find_informative_names,
    format_channels,
    match_channels,
)
from segwright.errors import Faults, InputError, format_shape
from segwright.logs import log
from segwright.volumes.formats.header import ImageHeader, get_header
from segwright.volumes.formats.names import format_name
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

_FORMATS_WITH_NAMED_AXES = ("tiff", "ome_zarr", "hdf5", "n5")
_RETRAIN_REMEDY = "Train it again to use the true voxel size."


class ReadingRules(Config):
    """How the images of one model are read. The rules are stored with the model."""

    version: Literal[1, 2] = 2  # 1 reads a TIFF's values and rows as stored and time as depth, and guesses z spacing
    channel_names: tuple[str, ...] = ()  # from the training files' headers, in the network's order. "" if unnamed
    file_names: tuple[str, ...] = ()  # the channel names in the training cases' file names, such as FLAIR and T1c
    stacks_planes: bool = False  # whether time points and the like are read as slices, since the user set a spacing
    aspect: tuple[PositiveFloat, ...] = ()  # the spacing divided by its minimum, if the files specify no unit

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
            "other names, rename them in the file, or save it without names and in that order."
        )

    def resolve_spacing(self, image: Volume, name: object) -> Volume:
        """Return the image with the voxel size that the model assumes for it. Refuse a time series."""
        header = get_header(image)
        if self.version > 1:
            if not self.stacks_planes:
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
    cases: Sequence[Case], description: Description, faults: Faults, *, has_spacing: bool
) -> ReadingRules:
    """Return the rules for a new model, from its cases' headers. `has_spacing` is whether the user set a spacing."""
    names = {}
    headers = []
    for paths in sorted({case.images for case in cases}):
        if format_name(paths[0]) not in _FORMATS_WITH_NAMED_AXES:
            continue
        volumes = list(map(read, paths))
        names[paths[0]] = find_informative_names(join_channel_names(volumes))
        headers.append(get_header(volumes[0]))
        if not has_spacing:
            with faults.collect():
                _require_slices(headers[-1], paths[0])
    aspects = Counter(header.aspect for header in headers if header.aspect)
    return ReadingRules(
        channel_names=_choose_channel_names(names, description.channel_names, faults),
        file_names=find_common_file_names(case.images for case in cases),
        stacks_planes=has_spacing and any(header.plane_kind for header in headers),
        aspect=max(aspects, key=aspects.__getitem__, default=()),
    )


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
    if header.plane_kind:
        raise InputError(
            f"{name}: its planes are {header.plane_kind}, not the slices of a volume. Save each as a 2D image of "
            "its own (in Fiji: File > Save As > Image Sequence). If they are slices, name that axis z (in Fiji: "
            "Image > Properties), or train with their voxel size: --set spacing=Z,Y,X."
        )
