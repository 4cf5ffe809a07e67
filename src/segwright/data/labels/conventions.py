"""Sample a data set's masks, and reconcile their conventions: 1 or 255 for a class, palettes in another order."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segwright.data.description import Description
from segwright.data.labels.files import read_label_file
from segwright.data.labels.smoothing import require_sharp
from segwright.data.labels.values import BINARY_VALUES, palette_values, read_mask, unique_values
from segwright.errors import InputError
from segwright.volumes.box import Box
from segwright.volumes.formats.names import ending
from segwright.volumes.reading import read
from segwright.volumes.volume import Volume

_FEWEST_LABELS = 3
_MOST_LABELS = 12
_ENOUGH_VOXELS = 2**24
_MAY_HAVE_A_PALETTE = (".png", ".gif", ".bmp", ".tif", ".tiff")
_MANY_VALUES = 8
log = logging.getLogger(__name__)
LabelParts = Sequence[tuple[Path, Box | None]]  # each label's path, and a box in it unless all is meant


@dataclass(frozen=True)
class SampledLabel:
    """A decoded mask, with the values that it holds."""

    path: Path
    volume: Volume
    values: frozenset[int]


def sample_labels(labels: LabelParts, description: Description) -> list[SampledLabel]:
    """Return up to twelve of the labels, and fewer if they are large."""
    sample: list[SampledLabel] = []
    voxels = 0
    for index in np.random.default_rng(0).permutation(len(labels))[:_MOST_LABELS]:
        if len(sample) >= _FEWEST_LABELS and voxels >= _ENOUGH_VOXELS:
            break
        path, box = labels[index]
        with suppress(InputError):  # a damaged or smoothed label is reported when all are read
            volume = read_label_file(path, description, threshold=None, box=box)
            values = unique_values(volume.array)
            require_sharp(volume.array[0], description.values, path, values=values)
            sample.append(SampledLabel(path, volume, frozenset(values)))
            voxels += volume.array.size
    return sample


def detect_foreground(description: Description, sample: Sequence[SampledLabel]) -> Description:
    """Return the description with `foreground` set, if the labels are binary masks."""
    value_sets = [label.values - {0, description.ignore} for label in sample]
    counts = Counter(value for values in value_sets for value in values)
    declared = description.values | (description.learnt - {0})
    is_binary = counts and all(len(values) <= 1 for values in value_sets) and {*counts, *declared} <= BINARY_VALUES
    if not is_binary or len(declared) > 1 or description.named or description.overlap:
        return description
    return replace(description, foreground=min(declared) if declared else max(sorted(counts), key=counts.__getitem__))


def detect_palettes(description: Description, labels: Sequence[Path]) -> Description:
    """Return the description with `by_colour` set, if the labels agree in their colours and not in their indices.

    A palette is only for display in most masks. But a program that builds it from each picture's colours gives one
    class another index in each file.
    """
    by_palette = {}
    plain = []
    for path in labels:
        if ending(path).lower() in _MAY_HAVE_A_PALETTE:
            with suppress(InputError):  # here and below, a damaged file is reported when its case is read
                palette = getattr(read(path).header, "palette", None)
                if palette is None:
                    plain.append(path)
                else:
                    by_palette[palette.tobytes()] = (path, palette)
    if not by_palette or (len(by_palette) == 1 and not plain):
        return description
    colours = {}
    for path, palette in list(by_palette.values())[:_MOST_LABELS]:
        with suppress(InputError):
            indices = unique_values(read(path).array)
            colours[path] = dict(zip(indices, palette_values(palette).take(indices, mode="clip").tolist(), strict=True))
    plain_values: set[int] = set()
    for path in plain[:_MOST_LABELS]:
        with suppress(InputError):
            plain_values.update(unique_values(read_mask(path).array))
    if not _are_meant_as_colours(colours, plain_values, description):
        return description
    log.info("The labels' indices differ from file to file, so their palettes' colours are taken as the classes.")
    return replace(description, by_colour=True)


def _are_meant_as_colours(colours: dict[Path, dict[int, int]], plain: set[int], description: Description) -> bool:
    """`colours` gives each index's colour in some files with a palette, and `plain` the values of those without."""
    pairs = {pair for table in colours.values() for pair in table.items()}
    indices = {index for index, _ in pairs}
    shown = {colour for _, colour in pairs}
    if description.values and description.values <= indices:
        return False
    are_distinct = all(len(set(table.values())) == len(table) for table in colours.values())
    is_reordered = are_distinct and len(shown) < min(len(pairs), len(indices) + 1)
    if is_reordered or len(plain & shown) > len(plain & indices):
        return True
    if len(pairs) == len(indices) or len(indices) > _MANY_VALUES or description.classes:
        return False
    if len(shown) < len(pairs):
        return True
    index = next(index for index in sorted(indices) if sum(index == other for other, _ in pairs) > 1)
    first, second, *_ = {table[index]: path for path, table in colours.items() if index in table}.values()
    raise InputError(
        f"{first} and {second.name}: their palettes give the index {index} two colours. If the colours are the "
        'classes, save the masks as RGB. If the indices are, name them in dataset.json: {"labels": {"cell": 1}}.'
    )
