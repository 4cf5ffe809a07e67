"""Find which value of the files in `scribbles/` means undrawn, and which background. Refuse where that is unclear."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segwright.data.case import Case, Dataset
from segwright.data.description import Description, name_key
from segwright.data.labels import outlines
from segwright.data.labels.conventions import sample_labels
from segwright.data.labels.files import read_label_file
from segwright.data.labels.scribble_evidence import Drawings
from segwright.data.labels.values import value_name
from segwright.data.scribbles import IGNORED, Scribbles, read_scribble_keys
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.volumes.formats.names import outline_format

_BACKGROUND_NAMES = ("background", "bg")
_PLACEHOLDER = re.compile(r"(label|class|segment)?[ _-]?\d+", re.IGNORECASE)  # a name that may stand for background
_CHOICES = (
    'Say what is drawn, in dataset.json. If one value is background: {"labels": {"background": VALUE}}. If none is: '
    '{"whole": "slices"} for slices that are drawn completely, {"whole": "regions"} for some complete regions, or '
    '{"objects": true} for complete objects with ids. Otherwise draw some background.'
)


def open_scribbles(dataset: Dataset, folder: Path, faults: Faults, *, are_objects: bool | None) -> Dataset:
    """Return the data set with its conventions. A case on which nothing is drawn becomes an unlabelled image.

    `are_objects` is None if the task is still to be inferred.
    """
    sparse = {name: case for name, case in dataset.cases.items() if folder in case.label.parents}
    keys = read_scribble_keys(dataset.root)
    are_objects = keys.objects or are_objects
    outlined = [case.label for case in sparse.values() if outline_format(case.label)]
    if outlined and are_objects is None:
        are_objects = outlines.are_objects(outlined)
    description = replace(dataset.description, overlap=False)
    if outlined and not are_objects:
        description = _number_outlined_background(description)

    counts = {}
    for name, case in sparse.items():
        with faults.collect():
            values, voxels = np.unique_counts(read_label_file(case.label, description, threshold=None).array)
            counts[name] = dict(zip(values.tolist(), voxels.tolist(), strict=True))
    undrawn = description.ignore
    if outlined or undrawn is None:
        undrawn = 0 if outlined else _find_undrawn({sparse[name].label: each for name, each in counts.items()}, folder)
    blank = {name: sparse[name].images for name, values in counts.items() if values.keys() == {undrawn}}
    cases = {name: case for name, case in dataset.cases.items() if name not in blank}
    drawn = {value for values in counts.values() for value in values} - {undrawn}
    if not drawn:
        raise InputError(f"{folder}: nothing is drawn in it. Draw some strokes on each class, and on the background.")

    named = [values[0] for name, values in description.classes.items() if name_key(name) in _BACKGROUND_NAMES]
    background = named[0] if named else 0
    classes = {name: each for name, each in description.classes.items() if each[0] not in (undrawn, background)}
    drawings = Drawings([sparse[name] for name in counts if name not in blank], description, undrawn, background)
    description = replace(description, classes=classes)
    if are_objects is None:
        are_objects = drawings.number_objects(description)
    whole = "regions" if outlined else keys.whole
    scribbles = Scribbles(
        folder, undrawn, background, whole == "slices", whole == "regions" or are_objects, are_objects
    )
    if not whole and background not in drawn:
        meant = {each[0] for name, each in classes.items() if not _PLACEHOLDER.fullmatch(name)}
        scribbles = _infer_background(scribbles, drawings, drawn, are_named=bool(named) or drawn <= meant)
        classes = {name: each for name, each in classes.items() if each[0] != scribbles.background}
    log.info("%s: %s is undrawn, and the background is %s.", folder, value_name(undrawn), _describe(scribbles, drawn))

    description = replace(description, classes=classes, ignore=IGNORED, scribbles=scribbles)
    if not are_objects:
        _require_same_classes(list(cases.values()), description, drawn - {scribbles.background})
    groups = {name: group for name, group in dataset.groups.items() if name in cases}
    images = dataset.unlabelled_images | blank
    return replace(dataset, cases=cases, groups=groups, description=description, unlabelled_images=images)


def _number_outlined_background(description: Description) -> Description:
    """Return the description with a value for the outlines that are named as background, since 0 is undrawn."""
    if 0 not in description.named.values():
        return description
    value = max(description.values, default=0) + 1
    named = {name: number or value for name, number in description.named.items()}
    return replace(description, named=named, classes=description.classes | {"background": (value,)})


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
                'of every file. Use one value in all, or name it in dataset.json: {"labels": {"ignore": 255}}. '
                "A complete mask belongs in labels/."
            )
    return undrawn


def _infer_background(scribbles: Scribbles, drawings: Drawings, drawn: set[int], *, are_named: bool) -> Scribbles:
    """Return the conventions of files in which no drawn value is declared as background, or is 0."""
    if scribbles.are_objects:
        return replace(scribbles, whole_slices=drawings.lie_in_slices())
    outermost = None if are_named or len(drawn) < 2 else drawings.find_outermost()
    if outermost is not None:
        message = "%s: %s is taken for background, since it lies around the others. Name it so in dataset.json."
        log.warning(message, scribbles.folder, value_name(outermost))
        return replace(scribbles, background=outermost)
    whole_slices = drawings.lie_in_slices()
    may_hold_background = len(drawn) > 1 and not are_named and not whole_slices
    if not may_hold_background and not drawings.are_strokes() and drawings.follow_edges():
        return replace(scribbles, whole_slices=whole_slices, whole_objects=not whole_slices)
    values = format_list(map(value_name, sorted(drawn)))
    raise InputError(f"{scribbles.folder}: holds {values}, and it is unclear what the background is. {_CHOICES}")


def _require_same_classes(cases: Sequence[Case], description: Description, drawn: set[int]) -> None:
    assert description.scribbles
    folder = description.scribbles.folder
    paths = [path for case in cases for path in (case.label, case.dense_label) if path and folder not in path.parents]
    for label in sample_labels([(path, None) for path in paths], description):
        if not label.values <= {0, *drawn, *description.values}:
            raise InputError(
                f"{label.path}: holds {format_list(sorted(label.values))}, but the classes in {folder} are "
                f"{format_list(sorted(drawn))}. Give a class one value in both, and name each in dataset.json."
            )


def _describe(scribbles: Scribbles, drawn: set[int]) -> str:
    parts = {
        f"drawn as {value_name(scribbles.background)}": scribbles.background in drawn,
        "the rest of each slice that is drawn on": scribbles.whole_slices,
        "a rim around each drawn object": scribbles.whole_objects and not scribbles.whole_slices,
    }
    return ", and ".join(text for text, applies in parts.items() if applies)
