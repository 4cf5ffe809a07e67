"""Sample a few labels from all over a data set, from which its task and its conventions are guessed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segwright.data.description import Description
from segwright.data.label_files import read_label_file
from segwright.data.masks import unique_values
from segwright.data.smoothing import require_sharp
from segwright.errors import InputError
from segwright.volumes.box import Box
from segwright.volumes.volume import Volume

_FEWEST_LABELS = 3
_MOST_LABELS = 12
_ENOUGH_VOXELS = 2**24


@dataclass(frozen=True)
class SampledLabel:
    """A decoded mask, with the values that it holds."""

    path: Path
    volume: Volume
    values: frozenset[int]


def sample_labels(labels: Sequence[tuple[Path, Box | None]], description: Description) -> list[SampledLabel]:
    """Return up to twelve of the labels, or of those boxes in them, and fewer if they are large.

    One that cannot be read, or was smoothed, is passed over: it is reported when all are read.
    """
    sample: list[SampledLabel] = []
    voxels = 0
    for index in np.random.default_rng(0).permutation(len(labels))[:_MOST_LABELS]:
        if len(sample) >= _FEWEST_LABELS and voxels >= _ENOUGH_VOXELS:
            break
        path, box = labels[index]
        try:
            volume = read_label_file(path, description, threshold=None, box=box)
            values = unique_values(volume.array)
            require_sharp(volume.array[0], description.values, path, values=values)
        except InputError:
            continue
        sample.append(SampledLabel(path, volume, frozenset(values)))
        voxels += volume.array.size
    return sample
