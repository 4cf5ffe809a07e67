"""The classes of objects, such as cell types: from a class map in `classes/`, or from the annotations' own."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np

from segwright.data.description import Description
from segwright.data.images.grids import match_grid
from segwright.data.labels.files import read_label_file
from segwright.data.labels.outlines import list_object_classes
from segwright.data.labels.values import value_name
from segwright.data.layouts.mask_detection import rename_after_images
from segwright.data.naming import index_by_stem
from segwright.errors import InputError
from segwright.logs import log
from segwright.volumes.box import Box
from segwright.volumes.formats.names import container, image_files, stem
from segwright.volumes.objects import split_into_blocks
from segwright.volumes.volume import Volume

MAX_OBJECT_CLASSES = 64
_FOLDERS = ("classes", "types")


def find_class_map(label: Path) -> Path | None:
    """Return the file that has the label's name in the folder `classes/` beside its own, if there is one."""
    root = container(label).absolute().parent.parent
    for folder in (root / name for each in _FOLDERS for name in (each, each.title())):
        if folder.is_dir() and folder != label.absolute().parent:
            files = _index_files(folder, folder.stat().st_mtime_ns)
            found = rename_after_images({stem(label): label}, files)
            return next((files[name] for name in found if name in files), None)
    return None


def guess_from_class_maps(labels: Iterable[Path]) -> str | None:
    """Return the task of objects if any of the labels has a class map."""
    path = next(filter(None, map(find_class_map, labels)), None)
    if path:
        log.info("The labels are taken as objects, and %s as their classes.", path.parent)
    return "instances" if path else None


@lru_cache(8)
def _index_files(folder: Path, version: int) -> dict[str, Path]:
    return index_by_stem(image_files(folder))


def read_object_classes(
    label: Path, stored: Volume, ids: Volume, description: Description, box: Box | None = None
) -> dict[int, str]:
    """Return the class of each object in `ids`, which renumbers the label's `stored` ids within `box`."""
    path = find_class_map(label)
    if path is None:
        names = dict(enumerate(list_object_classes(label, description), 1))
        return vote_on_classes(ids, stored, names) if any(names.values()) else {}
    types = read_label_file(path, Description(overlap=False), threshold=None, box=box)
    types = match_grid(types, ids, (path, label), trust_grid="")
    values = set(np.unique(types.array).tolist()) - {0, description.ignore}
    if len(values) > MAX_OBJECT_CLASSES:
        cause = f"holds {len(values)} values, and objects can have {MAX_OBJECT_CLASSES} classes."
        raise InputError(f"{path}: {cause} Give each object's voxels the value of its class.")
    declared = {each[0]: name for name, each in description.classes.items()}
    return vote_on_classes(ids, types, {value: declared.get(value, value_name(value)) for value in values})


def vote_on_classes(ids: Volume, types: Volume, names: Mapping[int, str]) -> dict[int, str]:
    """Return for each object the name of the value that most of its voxels have in `types`. Both may be lazy."""
    votes: Counter[tuple[int, int]] = Counter()
    for block in split_into_blocks(ids.shape).boxes():
        numbers = ids.read(block)
        inside = numbers > 0
        if inside.any():
            values, indices = np.unique(types.read(block)[inside], return_inverse=True)
            pairs, counts = np.unique(numbers[inside].astype(np.int64) * len(values) + indices, return_counts=True)
            keys = zip((pairs // len(values)).tolist(), values[pairs % len(values)].tolist(), strict=True)
            votes.update(dict(zip(keys, counts.tolist(), strict=True)))
    winners = {number: names[value] for (number, value), _ in reversed(votes.most_common()) if names.get(value)}
    return dict(sorted(winners.items()))
