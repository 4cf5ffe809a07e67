"""The rules by which a model's files are read. They are stored with the model."""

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
from segwright.data.channel_files import usual_file_names
from segwright.data.channel_names import are_other_stains, channel_key, channel_order, listed, telling_names
from segwright.data.description import Description
from segwright.errors import Faults, InputError, format_shape
from segwright.volumes.formats import read
from segwright.volumes.formats.header import ImageHeader, header_of
from segwright.volumes.formats.names import format_name
from segwright.volumes.volume import Volume

_FORMATS_WITH_NAMED_AXES = ("tiff", "ome_zarr", "hdf5", "n5")
log = logging.getLogger(__name__)


class Reading(Config):
    """How the images of one model are read."""

    version: Literal[1, 2] = 2
    """Version 1 takes a TIFF's values and rows as they are stored and time as depth, and fills in a missing z step."""
    channel_names: tuple[str, ...] = ()
    """As the training files state them, in the network's order. A channel without a telling name has ""."""
    file_names: tuple[str, ...] = ()
    """What the names of each training case's files share with the other cases', such as FLAIR and T1c."""
    stacks_planes: bool = False
    """Whether time points and the like are taken as slices, because the user gave a step between them."""
    aspect: tuple[PositiveFloat, ...] = ()
    """The sides of a voxel over its shortest, where the training files give sizes without a unit."""

    def in_the_order_of(self, other: "Reading") -> "Reading":
        """Return these rules with the other's order of channels, if both name the same ones."""
        if sorted(map(channel_key, self.channel_names)) != sorted(map(channel_key, other.channel_names)):
            return self
        return self.model_copy(update={"channel_names": other.channel_names})

    def in_channel_order(self, image: Volume, name: object) -> Volume:
        """Return the image with its named channels in the network's order. Refuses one that names others."""
        found = telling_names(header_of(image).channel_names)
        if not found or not len(found) == len(self.channel_names) == image.channels:
            return image
        order = channel_order(found, self.channel_names)
        if order is None:
            order = self._order_with_one_renamed(found, name)
        if order == sorted(order):
            return image
        log.info(
            "%s has its channels in another order. They are matched by name to %s.", name, listed(self.channel_names)
        )
        names = tuple(found[index] for index in order)
        return replace(image, voxels=image.array[order], header=replace(image.header, channel_names=names))

    def _order_with_one_renamed(self, found: Sequence[str], name: object) -> list[int]:
        """Return the order if only one channel has another name, which leaves it one place. Refuses any other."""
        wanted = set(map(channel_key, self.channel_names))
        others = [each for each in found if channel_key(each) not in wanted]
        order = channel_order(["" if each in others else each for each in found], self.channel_names)
        if order and len(others) == 1:
            trained = self.channel_names[order.index(found.index(others[0]))]
            if len(found) == 1 or not are_other_stains(others[0], trained):
                log.warning(
                    "%s names its channel %s, and the training images name theirs %s. They are taken to be the same.",
                    *(name, others[0], trained),
                )
                return order
        raise InputError(
            f"{_other_channels(name, found, self.channel_names)} Give an image of those. If they are the same under "
            "other names, rename them in the file, or save it without names and in that order."
        )

    def with_spacing(self, image: Volume, name: object) -> Volume:
        """Return the image with the voxel size that the model takes it to have. Refuses a movie."""
        header = header_of(image)
        if self.version > 1:
            if not self.stacks_planes:
                _require_slices(header, name)
            return image
        if (former_affine := getattr(image.header, "former_affine", None)) is not None:
            log.warning(
                "%s: this model is from a release that believes a NIfTI header's sform alone, and keeps to that. "
                "Train it again to use the true voxel size.",
                name,
            )
            return replace(image, affine=former_affine, unit="mm")
        if header.former_spacing is None:
            return image
        former = Volume.from_spacing(image.voxels, header.former_spacing or None)
        if former.unit == image.unit == "mm" and not np.allclose(former.spacing, image.spacing, atol=0):
            log.warning(
                "%s has voxels of %s mm, but this model is from a release that reads them as %s mm, and keeps to that. "
                "Train it again to use the true size.",
                *(name, format_shape(image.spacing), format_shape(former.spacing)),
            )
        return replace(image, affine=former.affine, unit=former.unit)


LATEST = Reading()
FIRST_VERSION = Reading(version=1)


def choose_reading(cases: Sequence[Case], description: Description, faults: Faults, *, has_spacing: bool) -> Reading:
    """Return the rules for a new model, from its cases' headers. `has_spacing` says that the user gave a voxel size."""
    names = {}
    headers = []
    for paths in sorted({case.images for case in cases}):
        if format_name(paths[0]) not in _FORMATS_WITH_NAMED_AXES:
            continue
        files = [read(path) for path in paths]
        if not has_spacing:
            with faults.noting():
                _require_slices(header_of(files[0]), paths[0])
        names[paths[0]] = telling_names(joined_channel_names(files))
        headers.append(header_of(files[0]))
    usual_aspect = Counter(header.aspect for header in headers if header.aspect).most_common(1)
    return Reading(
        channel_names=_shared_channel_names(names, description, faults),
        file_names=usual_file_names(case.images for case in cases),
        stacks_planes=has_spacing and any(header.stacked for header in headers),
        aspect=usual_aspect[0][0] if usual_aspect else (),
    )


def _shared_channel_names(
    names: Mapping[Path, tuple[str, ...]], description: Description, faults: Faults
) -> tuple[str, ...]:
    """Return the most common names, in the order of dataset.json if it lists them. A case with others is a fault."""
    counts = Counter(filter(None, names.values()))
    if not counts:
        return ()
    usual = max(counts, key=lambda found: (all(found), counts[found]))
    example = next(path for path, found in names.items() if found == usual)
    odd = {
        path: found for path, found in names.items() if len(found) == len(usual) and channel_order(found, usual) is None
    }
    declared = description.channel_names
    if odd and (len(usual) == 1 or len(declared) == len(usual)):
        path = min(odd)
        log.log(
            logging.INFO if declared else logging.WARNING,
            "%s names its channel(s) %s, and %s names them %s. They are taken to be the same, in their stored order.",
            *(path, listed(odd[path]), example, listed(usual)),
        )
        return ()
    faults.extend(
        f"{_other_channels(path, found, usual)} If they are the same under other names, rename them in the file, or "
        "list channel_names in a dataset.json, which pairs such channels in their stored order."
        for path, found in odd.items()
    )
    if sorted(map(channel_key, declared)) == sorted(map(channel_key, usual)):
        return telling_names(declared)
    return usual


def joined_channel_names(files: Sequence[Volume]) -> tuple[str, ...]:
    """Return a name for each channel of a case's files, which is "" where a file states none."""
    return tuple(name for file in files for name in header_of(file).channel_names or [""] * file.channels)


def _other_channels(name: object, found: Sequence[str], wanted: Sequence[str]) -> str:
    """Return the cause, for an image whose channels are not the wanted ones."""
    return f"{name}: has the channels {listed(found)}, but the training images have {listed(wanted)}."


def _require_slices(header: ImageHeader, name: object) -> None:
    """Refuse a movie, or another stack whose planes are not slices."""
    if header.stacked:
        raise InputError(
            f"{name}: its planes are {header.stacked}, not the slices of a volume. Save each as a 2D image of its own "
            "(in Fiji: File > Save As > Image Sequence). If they are slices, name that axis z (in Fiji: Image > "
            "Properties), or train with their voxel size: --set spacing=Z,Y,X."
        )
