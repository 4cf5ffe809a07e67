"""Find which value of the files in `scribbles/` means undrawn, and which background. Refuse where that is unclear."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segwright.data.case import Dataset
from segwright.data.description import Description, name_key
from segwright.data.labels.conventions import SampledLabel, are_strokes, fullest_slices, sample_labels, values_touch
from segwright.data.labels.files import read_label_file
from segwright.data.labels.objects_or_classes import numbers_objects
from segwright.data.labels.values import unique_values, value_name
from segwright.data.scribbles import IGNORED, Scribbles, find_drawn_slices, find_nearest_values
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.volumes.box import Array

_CLEAR_FRACTION = 0.85
_BACKGROUND_NAMES = ("background", "bg")
_NAME_THEM = 'Name the values in dataset.json: {"labels": {"background": 1, "cell": 2}}.'


def open_scribbles(dataset: Dataset, folder: Path, faults: Faults, *, are_objects: bool | None) -> Dataset:
    """Return the data set with its conventions. A case on which nothing is drawn becomes an unlabelled image.

    `are_objects` is None if the task is still to be inferred.
    """
    description = replace(dataset.description, overlap=False)
    are_objects = description.object_masks or are_objects
    counts = {}
    for name, case in dataset.cases.items():
        with faults.collect():
            counts[name] = _count_values(read_label_file(case.label, description, threshold=None).array)
    undrawn = description.ignore
    if undrawn is None:
        undrawn = _find_undrawn({dataset.cases[name].label: values for name, values in counts.items()}, folder)
    blank = {name: dataset.cases[name].images for name, values in counts.items() if values.keys() == {undrawn}}
    cases = {name: case for name, case in dataset.cases.items() if name not in blank}
    if not cases:
        raise InputError(f"{folder}: nothing is drawn in it. Draw some strokes on each class, and on the background.")

    named = [values[0] for name, values in description.classes.items() if name_key(name) in _BACKGROUND_NAMES]
    drawn = {value for values in counts.values() for value in values} - {undrawn}
    sample = sample_labels([(case.label, None) for case in cases.values()], replace(description, ignore=None))
    scribbles = Scribbles(
        folder, undrawn, named[0] if named else 0, whole_objects=bool(are_objects), are_objects=bool(are_objects)
    )
    if scribbles.background not in drawn:
        scribbles = _infer_background(scribbles, sample, description, drawn, are_objects)
    elif are_objects is None and _show_objects(sample, scribbles, description):
        scribbles = replace(scribbles, whole_objects=True, are_objects=True)
    log.info("%s: %s is undrawn, and the background is %s.", folder, value_name(undrawn), _describe(scribbles))

    special = ((undrawn,), (scribbles.background,))
    classes = {name: values for name, values in description.classes.items() if values not in special}
    description = replace(description, classes=classes, ignore=IGNORED, scribbles=scribbles)
    dense = [(case.dense_label, None) for case in cases.values() if case.dense_label]
    for label in sample_labels(dense, description) if not scribbles.are_objects else ():
        if not label.values <= drawn - {scribbles.background} | {0}:
            raise InputError(
                f"{label.path}: holds {format_list(sorted(label.values))}, but the classes in {folder} are "
                f"{format_list(sorted(drawn - {scribbles.background}))}. Give a class one value in both, and draw each."
            )
    groups = {name: group for name, group in dataset.groups.items() if name in cases}
    images = {**dataset.unlabelled_images, **blank}
    return replace(dataset, cases=cases, groups=groups, description=description, unlabelled_images=images)


def _count_values(mask: Array) -> dict[int, int]:
    values = unique_values(mask)
    if len(values) > 8:
        return dict(zip(*(each.tolist() for each in np.unique(mask, return_counts=True)), strict=True))
    return {value: int(np.count_nonzero(mask == value)) for value in values}


def _find_undrawn(counts: Mapping[Path, Mapping[int, int]], folder: Path) -> int:
    """Return the value that fills most of every file."""
    commonest = {path: max(values, key=values.__getitem__) for path, values in counts.items()}
    if not commonest:
        raise InputError(f"{folder}: none of its files can be read. `segwright check` says why.")
    undrawn = Counter(commonest.values()).most_common(1)[0][0]
    for path, values in counts.items():
        fraction = values.get(undrawn, 0) / sum(values.values())
        if fraction <= 0.5:
            raise InputError(
                f"{path}: {value_name(undrawn)} fills {fraction:.0%} of it, but the value for undrawn must fill most "
                'of every file. Use one value in all, or name it in dataset.json: {"labels": {"ignore": 255}}.'
            )
    return undrawn


def _infer_background(
    scribbles: Scribbles,
    sample: Sequence[SampledLabel],
    description: Description,
    drawn: set[int],
    objects: bool | None,
) -> Scribbles:
    """Return the conventions of files in which no drawn value is declared as background, or is 0."""
    folder = scribbles.folder
    stacks = [fullest_slices(label.volume.array[0], scribbles.undrawn) for label in sample]
    are_thin = all(are_strokes(stacks, value) for value in list(drawn)[:16])
    are_named = drawn <= description.values
    if objects or (objects is None and not are_thin and _show_objects(sample, scribbles, description)):
        whole_slices = _lie_in_slices(sample, scribbles.undrawn)
        return replace(scribbles, whole_objects=True, are_objects=True, whole_slices=whole_slices)
    outermost = None if are_named or len(drawn) < 2 else _find_outermost(stacks, scribbles.undrawn)
    are_regions = not are_thin and (len(drawn) == 1 or are_named or values_touch(stacks, scribbles.undrawn))
    fills_border = outermost is not None and np.mean([np.mean(_take_border(s) == outermost) for s in stacks]) > 0.05
    if are_regions and not fills_border:
        whole_slices = _lie_in_slices(sample, scribbles.undrawn)
        return replace(scribbles, whole_slices=whole_slices, whole_objects=not whole_slices)
    if outermost is not None:
        return replace(scribbles, background=outermost)
    values = format_list(map(value_name, sorted(drawn)))
    if len(drawn) == 1 or are_named:
        raise InputError(f"{folder}: has strokes of {values}, but none of background. Draw some. {_NAME_THEM}")
    raise InputError(f"{folder}: it is unclear which of {values} is the background. {_NAME_THEM}")


def _show_objects(sample: Sequence[SampledLabel], scribbles: Scribbles, description: Description) -> bool:
    """Return whether the drawn values number objects. Strokes never do."""
    stacks = [fullest_slices(label.volume.array[0], scribbles.undrawn) for label in sample]
    special = {scribbles.undrawn, scribbles.background}
    values = sorted(frozenset().union(*(label.values for label in sample)) - special)
    if all(are_strokes(stacks, value) for value in values[:16]):
        return False
    masks = [label.volume.holding(label.volume.array * ~np.isin(label.volume.array, [*special])) for label in sample]
    plain = [
        replace(label, volume=mask, values=label.values - special | {0})
        for label, mask in zip(sample, masks, strict=True)
    ]
    classes = {name: values for name, values in description.classes.items() if values[0] not in special}
    return numbers_objects(plain, replace(description, classes=classes, ignore=None))


def _lie_in_slices(sample: Sequence[SampledLabel], undrawn: int) -> bool:
    """Return whether nearly all that is drawn lies in single slices of volumes."""
    inside = 0
    total = 0
    for label in sample:
        is_drawn = label.volume.array[0] != undrawn
        total += int(is_drawn.sum())
        for axis in range(3) if is_drawn.ndim == 3 and min(is_drawn.shape) > 2 else ():
            inside += int(np.moveaxis(is_drawn, axis, 0)[find_drawn_slices(is_drawn, axis)].sum())
    return bool(inside > _CLEAR_FRACTION * total)


def _find_outermost(stacks: Sequence[Array], undrawn: int) -> int | None:
    """Return the value whose strokes are the nearest along nearly all of the images' borders."""
    planes = [plane for stack in stacks for plane in stack if len(unique_values(plane)) > 2]
    votes: Counter[int] = Counter()
    for plane in planes:
        votes.update(_take_border(find_nearest_values(plane, plane != undrawn, (1, 1))).tolist())
    return next((value for value, count in votes.items() if count > _CLEAR_FRACTION * votes.total()), None)


def _take_border(planes: Array) -> Array:
    return np.concatenate([planes[..., [0, -1], :].ravel(), planes[..., [0, -1]].ravel()])


def _describe(scribbles: Scribbles) -> str:
    if scribbles.whole_slices:
        return "the rest of each slice that is drawn on"
    drawn = f"drawn as {value_name(scribbles.background)}"
    if not scribbles.whole_objects:
        return drawn
    return "a rim around each drawn object" + (f", and what is {drawn}" * (scribbles.background != scribbles.undrawn))
