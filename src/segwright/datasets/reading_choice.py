"""Choosing how a new model's files are read, from the headers of its cases."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from segwright.datasets.case import Case
from segwright.datasets.channel_names import channel_order, listed, name_key, telling_names
from segwright.datasets.description import Description
from segwright.datasets.reading import Reading, joined_channel_names, other_channels, require_slices
from segwright.datasets.task_names import Task
from segwright.errors import Faults
from segwright.volumes.formats import read
from segwright.volumes.formats.header import header_of
from segwright.volumes.formats.names import format_name

_FORMATS_WITH_NAMED_AXES = ("tiff", "ome_zarr", "hdf5", "n5")
log = logging.getLogger(__name__)


def choose_reading(
    cases: Sequence[Case], description: Description, task: Task, faults: Faults, *, has_spacing: bool
) -> Reading:
    """Return the rules for a new model, from its cases' headers. `has_spacing` says that the user gave a voxel size."""
    names = {}
    aspects = []
    for paths in sorted({case.images for case in cases}):
        if format_name(paths[0]) not in _FORMATS_WITH_NAMED_AXES:
            continue
        files = [read(path) for path in paths]
        if not has_spacing:
            with faults.noting():
                require_slices(header_of(files[0]), paths[0])
        names[paths[0]] = telling_names(joined_channel_names(files))
        aspects.append(header_of(files[0]).aspect)
    usual_aspect = Counter(filter(None, aspects)).most_common(1)
    return Reading(
        channel_names=_shared_channel_names(names, description, faults),
        stacks_planes=has_spacing,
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
    faults.extend(other_channels(path, found, usual) for path, found in odd.items())
    if sorted(map(name_key, declared)) == sorted(map(name_key, usual)):
        return telling_names(declared)
    return usual
