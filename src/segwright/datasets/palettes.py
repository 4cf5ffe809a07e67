"""Whether the classes of labels with a palette are their indices or their colours.

They are the indices, unless the files show otherwise. Tools that shrink or convert pictures renumber each palette.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from segwright.datasets.masks import distinct, read_mask, value_name
from segwright.errors import Faults, InputError
from segwright.volumes.box import Array
from segwright.volumes.formats import read_label
from segwright.volumes.formats.colours import in_palette_colours
from segwright.volumes.formats.header import header_of
from segwright.volumes.formats.names import format_name
from segwright.volumes.volume import Volume

_BLACK_AND_WHITE = np.array([[0, 0, 0], [255, 255, 255]], np.uint8)
_FILES_OF_A_KIND = 4
_MOST_KINDS = 64
log = logging.getLogger(__name__)


def in_colours(label: Volume) -> Volume:
    """Return a label that has a palette as RGB, and any other as it is."""
    palette = _palette(label)
    if palette is None:
        return label
    header = replace(label.header, palette=None, encoding="plain")
    if hasattr(label.header, "may_be_slices"):  # a TIFF, whose channels would be taken for masks
        header = replace(header, in_colour=True)
    return replace(label, voxels=in_palette_colours(label.array, palette), header=header)


def are_colours(labels: Iterable[Path], declared: set[int]) -> bool:
    """Return whether these labels' classes are their colours. `declared` are the values that dataset.json names."""
    by_palette = _by_palette(labels)
    if len(by_palette) < 2:
        return False
    plain = by_palette.pop(b"", [])[:_FILES_OF_A_KIND]
    tables = {}
    for paths in list(by_palette.values())[:_MOST_KINDS]:
        for path in paths[:_FILES_OF_A_KIND]:
            with Faults().noting():  # it is met again, and reported, when its case is read
                tables[path] = _colours_in_use(path)
    renumbered = _renumbered_colour(tables)
    if declared and not {colour for table in tables.values() for colour in table.values()} <= declared | {0}:
        if renumbered:
            raise InputError(
                f"The labels' palettes disagree: {renumbered}. Save them with one palette, or as the grey values "
                "that dataset.json names."
            )
        return False
    reason = renumbered or _colour_without_palette(tables, plain)
    if reason:
        log.info("Labels with a palette are read as their colours, since %s.", reason)
    else:
        _warn_of_recolouring(tables)
    return bool(reason)


def _by_palette(labels: Iterable[Path]) -> dict[bytes, list[Path]]:
    """Return the pictures and TIFFs by their palettes, under b"" those without one."""
    groups = defaultdict(list)
    for path in sorted(set(labels)):
        with Faults().noting():  # it is met again, and reported, when its case is read
            if format_name(path) in ("picture", "tiff"):
                palette = _palette(read_label(path))
                groups[b"" if palette is None else palette.tobytes()].append(path)
    return groups


def _palette(label: Volume) -> Array | None:
    if label.channels > 1:
        return None
    return _BLACK_AND_WHITE if getattr(label.header, "is_bilevel", False) else header_of(label).palette


def _colours_in_use(path: Path) -> dict[int, int]:
    """Return the label value that each index in use would have as a colour."""
    label = read_label(path)
    indices = distinct(label.array)
    swatches = replace(label, voxels=np.array(indices).reshape(1, 1, -1))
    return dict(zip(indices, read_mask(path, opened=in_colours(swatches)).array.ravel().tolist(), strict=True))


def _renumbered_colour(tables: dict[Path, dict[int, int]]) -> str:
    first: dict[int, tuple[Path, int]] = {}
    for path, table in tables.items():
        if len(set(table.values())) < len(table):  # its colours do not tell its classes apart
            return ""
        for index, colour in table.items():
            other, other_index = first.setdefault(colour, (path, index))
            if other_index != index:
                return f"the colour {value_name(colour)} is index {index} in {path} and {other_index} in {other}"
    return ""


def _colour_without_palette(tables: dict[Path, dict[int, int]], plain: list[Path]) -> str:
    indices = {index for table in tables.values() for index in table}
    owners = {colour: path for path, table in tables.items() for colour in table.values()}
    for path in plain:
        with Faults().noting():  # it is met again, and reported, when its case is read
            values = set(distinct(read_mask(path).array))
            shared = values & owners.keys() - indices
            if shared and not values & indices - owners.keys():
                return (
                    f"{path} holds the colour {value_name(min(shared))}, as the palette of {owners[min(shared)]} does"
                )
    return ""


def _warn_of_recolouring(tables: dict[Path, dict[int, int]]) -> None:
    """Warn where an index has several colours in palettes that list only what their files use."""
    first: dict[int, tuple[Path, int]] = {}
    for path, table in tables.items():
        palette = header_of(read_label(path)).palette
        if palette is None or len(palette) > len(table):
            continue
        for index, colour in table.items():
            other, other_colour = first.setdefault(index, (path, colour))
            if other_colour != colour:
                log.warning(
                    "Index %d is shown as %s in %s and as %s in %s, and is taken for one class. If those are two, "
                    "save the labels as RGB.",
                    *(index, value_name(colour), path, value_name(other_colour), other),
                )
                return
