"""Match the 2D files in a folder of slice masks to the slices of their image."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segwright.data.images.grids import match_grid
from segwright.data.images.stacks import is_picture_stack
from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.volumes.formats.names import format_name, stem
from segwright.volumes.formats.slices import parse_name_numbers, slice_files, slice_numbers
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

_RENAME_REMEDY = "Give each mask the name of its DICOM file"


def require_same_slices(label: Path, image: Path) -> None:
    """Refuse a folder of slice masks whose names do not identify their slices. No voxels are read."""
    if not is_picture_stack(label):
        return
    if format_name(image) == "dicom":
        _dicom_order(label, image, trust_grid=None)  # an ambiguous order is refused later, when the settings are known
        return
    mask_numbers = slice_numbers(label)
    image_numbers = slice_numbers(image)
    if not mask_numbers or not image_numbers:
        return
    offsets = {a - b for a, b in zip(mask_numbers, image_numbers, strict=False)}
    if len(offsets) > 1 and len({*np.diff(mask_numbers), *np.diff(image_numbers)}) > 1:
        unmatched = format_list(sorted(set(mask_numbers) ^ set(image_numbers)))
        raise InputError(f"{label}: its slices are not those of {image}: see {unmatched}. Add the missing ones.")
    if mask_numbers[0] != image_numbers[0]:
        message = "%s counts its slices from %d, and %s from %d. They are paired in order: check that none is shifted."
        log.warning(message, label, mask_numbers[0], image, image_numbers[0])


def order_by_dicom_slices(mask: Volume, label: Path, image: Path | None, *, trust_grid: str | None) -> Volume:
    """Return slice masks on their DICOM image's grid, and other masks unchanged. For `trust_grid`, see `match_grid`."""
    if len(mask.shape) < 3 or not is_picture_stack(label):
        return mask
    if image is None or format_name(image) != "dicom":
        slice_numbers(label)  # refuses names that define no order
        return mask
    ordered = replace(mask, voxels=mask.array[:, _dicom_order(label, image, trust_grid)])
    return match_grid(ordered, read(image), (label, image), trust_grid="")


def _dicom_order(label: Path, image: Path, trust_grid: str | None) -> list[int]:
    """Return, for each slice of the image, the index of its mask among the label's files."""
    from segwright.volumes.formats.dicom import read_series  # pydicom is slow to import

    frames = read_series(image)[0]
    masks = slice_files(label)
    paths = [frame.path for frame in frames]
    by_name = _match_by_name(masks, paths, [frame.instance for frame in frames])
    if by_name and len(by_name) == len(masks):
        missing = [frame.name for index, frame in enumerate(frames) if index not in by_name]
        if missing:
            remedy = "Add one of that name for each, all black where there is nothing to mark."
            raise InputError(f"{label}: has no mask for the DICOM slice(s) {format_list(missing)} of {image}. {remedy}")
        return [by_name[index] for index in range(len(frames))]
    if len(masks) != len(frames):
        cause = f"holds {len(masks)} masks, but the DICOM series {image} has {len(frames)} slices"
        raise InputError(f"{label}: {cause}. {_RENAME_REMEDY}, and give each slice one.")
    by_position = list(range(len(frames)))
    by_instance = _ranks([(frame.number or 0, frame.index) for frame in frames])
    by_file_number = _ranks_by_file_number(paths, slice_numbers(label))
    orders = {tuple(order) for order in (by_instance, by_file_number) if order}
    if trust_grid is None or orders <= {tuple(by_position)}:
        return by_position
    if len(orders) == 1 and by_file_number == by_position[::-1]:
        log.info("%s: its masks are paired with the DICOM files of %s in the order of their numbers.", label, image)
        return by_file_number
    raise InputError(
        f"{label}: its masks are numbered, but the DICOM slices of {image} run in one order by position and in another "
        f"by number, so either may be meant. {_RENAME_REMEDY}. If they are numbered by rising position: {trust_grid}."
    )


def _match_by_name(masks: Sequence[Path], paths: Sequence[Path], uids: Sequence[str]) -> dict[int, int]:
    """Map slice index to mask index, if every mask's name includes the file name or UID of a slice."""
    if len(set(paths)) < len(paths):
        return {}
    for names in (map(stem, paths), uids):
        slices = {name.lower(): index for index, name in enumerate(names) if name}
        found = {}
        for index, mask in enumerate(masks):
            matches = [part for part in _word_runs(stem(mask).lower()) if part in slices]
            if matches and len(slices) == len(paths):
                found[slices[max(matches, key=len)]] = index
        if len(found) == len(masks):
            return found
    return {}


def _word_runs(name: str) -> list[str]:
    """Return the name and each run of its words, except bare numbers, which may count anything."""
    gaps = list(re.finditer(r"[\W_]+", name))
    starts = [0, *(gap.end() for gap in gaps)]
    stops = [*(gap.start() for gap in gaps), len(name)]
    runs = (name[start:stop] for start in starts for stop in stops if start < stop)
    return [name, *(run for run in runs if not run.isdecimal())]


def _ranks_by_file_number(paths: Sequence[Path], numbers: Sequence[int]) -> list[int] | None:
    """Return the rank of each slice's file, if the files' numbers have the same steps as the masks' `numbers`."""
    in_names = list(map(parse_name_numbers, paths))
    if len(set(map(len, in_names))) > 1:
        return None
    counters = [column for column in zip(*in_names, strict=True) if len(set(column)) > 1]
    is_alike = len(counters) == 1 and np.array_equal(np.diff(sorted(counters[0])), np.diff(numbers))
    return _ranks([(number,) for number in counters[0]]) if is_alike else None


def _ranks(keys: Sequence[tuple[float, ...]]) -> list[int] | None:
    """Return the rank of each key in sorted order, or None if some keys are equal."""
    ranks = {key: rank for rank, key in enumerate(sorted(keys))}
    return [ranks[key] for key in keys] if len(ranks) == len(keys) else None
