"""Every channel of a case's files with its own values, for measurements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segwright.data.images.channel_files import parse_channel_names
from segwright.data.images.grids import can_resample, resample_to_grid, same_grid
from segwright.data.images.loading import crop_upright
from segwright.data.images.rules import ReadingRules, join_channel_names
from segwright.volumes.box import Array, Box
from segwright.volumes.formats.header import decode_colours, get_header
from segwright.volumes.reading import read


@dataclass(frozen=True)
class RawChannels:
    """A function that reads a box of the channels, and their names. An unnamed channel has its index."""

    read: Callable[[Box], Array]
    names: Sequence[str]


def open_raw_channels(paths: Sequence[Path], reading: ReadingRules) -> RawChannels:
    """Return the channels on the grid of the first file. Nothing is selected, cleaned or normalised."""
    files = [crop_upright(read(path), None, reading) for path in paths]
    names = join_channel_names(files)
    if not any(names) and len(names) == len(paths) > 1:
        names = parse_channel_names(tuple(paths))
    first = files[0]
    for index, file in enumerate(files):
        if file.shape != first.shape or (can_resample(file, first) and not same_grid(file, first)):
            files[index] = resample_to_grid(file, first, (paths[index], paths[0]), labels=False)

    def read_box(box: Box) -> Array:
        return np.concatenate([decode_colours(file.read(box), get_header(file), paths[0]) for file in files])

    has_palette = any(get_header(file).palette is not None for file in files)
    count = len(read_box(Box.of((1,) * len(first.shape)))) if has_palette else sum(file.channels for file in files)
    names = tuple(" ".join(name.split()) for name in names) if len(names) == count else ("",) * count
    named = [name if name and names.count(name) == 1 else str(index) for index, name in enumerate(names)]
    return RawChannels(read_box, named if len(set(named)) == count else list(map(str, range(count))))
