"""Which cases train and which validate."""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import BaseModel, TypeAdapter, ValidationError

from segwright.data.case import Case, Dataset, NamedSplit
from segwright.data.chunks import Chunks, in_chunks, slab_of
from segwright.data.masks import unique_values
from segwright.errors import InputError, format_list
from segwright.storage.text import read_json
from segwright.volumes.box import Box, bounding_box
from segwright.volumes.orientation import canonical, extent_dims
from segwright.volumes.volume import Volume

Fold = int | Literal["all"]
FOLDS = 5
UNGROUPED = "nnU-Net's fold"
"""How a split begins its description where each case counts as a patient of its own."""
_NNUNET_SEED = 12345
_SAMPLE_OF_ALL = 5
_MOST_EXTENTS = 255
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    train: tuple[Case, ...]
    validation: tuple[Case, ...]
    how: str

    @property
    def cases(self) -> tuple[Case, ...]:
        """Those of both sides, each once."""
        return tuple(dict.fromkeys((*self.train, *self.validation)))


class _Listed(BaseModel, defer_build=True):
    train: list[str]
    val: list[str]


def split(
    dataset: Dataset,
    fold: Fold,
    read_label: Callable[[Case], Volume],
    chunks: Chunks | None = None,
    *,
    holds_back: bool = False,
) -> Split:
    """`read_label` is called only where a single case has to be cut in space.

    If it `holds_back`, even the fold `all` keeps a few cases from training, for a method to decide by.
    """
    divided = _all_but_a_few if holds_back and fold == "all" else _whole_cases
    ignore = dataset.description.ignore
    if not (chunks and chunks.enabled):
        return divided(dataset, fold, lambda case, fold: _in_space(case, read_label(case), fold, ignore))
    whole = divided(dataset, fold, _in_slabs)
    train = in_chunks(whole.train, chunks, training=True)
    if fold == "all" and not holds_back:
        return Split(train, _sample(train), whole.how)
    return Split(train, in_chunks(whole.validation, chunks, training=False), whole.how)


def _sample(cases: tuple[Case, ...]) -> tuple[Case, ...]:
    return tuple(cases[i] for i in sorted(_shuffled(len(cases))[:_SAMPLE_OF_ALL]))


def _all_but_a_few(dataset: Dataset, fold: Fold, cut: Callable[[Case, int], Split]) -> Split:
    cases = tuple(dataset.cases.values())
    if len(cases) == 1:
        return cut(cases[0], 0)
    group_of = {case.name: dataset.groups.get(case.name, case.name) for case in cases}  # a merged set may have none
    group_of = group_of if len(set(group_of.values())) > 1 else {name: name for name in group_of}
    groups = sorted(set(group_of.values()))
    held = {groups[i] for i in _shuffled(len(groups))[: min(max(len(groups) // 10, 1), _SAMPLE_OF_ALL)]}
    train, validation = (tuple(c for c in cases if (group_of[c.name] in held) == side) for side in (False, True))
    return Split(train, validation, f"{len(validation)} case(s) held back to decide on growth; all others train")


def _whole_cases(dataset: Dataset, fold: Fold, cut: Callable[[Case, int], Split]) -> Split:
    if dataset.named_split:
        return _by_names(dataset, dataset.named_split)
    if dataset.parts and fold != "all":
        each = [_whole_cases(part, fold, cut) for part in dataset.parts]
        train, validation = (sum(sides, ()) for sides in zip(*((s.train, s.validation) for s in each), strict=True))
        return Split(train, validation, "in each data set, " + format_list(dict.fromkeys(s.how for s in each)))
    cases = tuple(dataset.cases.values())
    if fold == "all":
        how = "all cases train; the scores come from a few of them, so they flatter the model"
        return Split(cases, _sample(cases), how)
    if dataset.held_out:
        _require_fold(fold, 1, "split that the configuration names")
        validation = tuple(dataset.cases[name] for name in dataset.held_out)
        train = tuple(case for case in cases if case not in validation)
        return _noting_shared_patients(Split(train, validation, "as the configuration names"), dataset)
    if (dataset.root / "splits_final.json").exists():
        return _from_file(dataset, fold)
    if len(cases) == 1:
        _require_fold(fold, FOLDS, "parts of the one case")
        return cut(cases[0], fold)
    group_of = dataset.groups or {case.name: case.name for case in cases}
    groups = sorted(set(group_of.values()))
    if len(groups) == 1:
        raise InputError(f"{dataset.root}: its table of cases has one group, so none can be held out. Use --fold all.")
    _require_fold(fold, min(FOLDS, len(groups)), "folds")
    held_out = fold_of(groups, fold)
    how = f"fold {fold} by the groups in the table of cases" if dataset.groups else f"{UNGROUPED} {fold}"
    if dataset.by_patient:
        how = f"fold {fold}, by patient"
        if len(groups) < FOLDS:  # one of so few may have most of the cases, so the default fold takes the smallest
            sizes = Counter(group_of.values())
            held_out = {sorted(groups, key=sizes.__getitem__)[fold]}
    return Split(
        tuple(case for case in cases if group_of[case.name] not in held_out),
        tuple(case for case in cases if group_of[case.name] in held_out),
        how,
    )


def fold_of(names: Collection[str], fold: int, count: int = FOLDS) -> set[str]:
    """The names that nnU-Net would hold out in that fold, of so many."""
    ordered = sorted(names)
    return {ordered[index] for index in np.array_split(_shuffled(len(ordered)), count)[fold]}


def _by_names(dataset: Dataset, named: NamedSplit) -> Split:
    train = tuple(dataset.cases[name] for name in named.train if name in dataset.cases)
    validation = tuple(dataset.cases[name] for name in named.validation if name in dataset.cases)
    return Split(train, validation, named.how)


def _noting_shared_patients(given: Split, dataset: Dataset) -> Split:
    """A split that the user gave, which says so if it has a group of cases on both sides."""
    trained = {dataset.groups.get(case.name) for case in given.train} - {None}
    shared = [case.name for case in given.validation if dataset.groups.get(case.name) in trained]
    if not shared:
        return given
    owner = "patient" if dataset.by_patient else "group"
    log.warning(
        "The given split holds out %s, but other cases of the same %s train, which flatters the scores. Put all of a "
        "%s's cases on one side, or give no split.",
        format_list(shared),
        owner,
        owner,
    )
    how = (
        f"{given.how}, where {len(shared)} validation case(s) have their {owner} in training, which flatters the scores"
    )
    return replace(given, how=how)


def fold_count(dataset: Dataset) -> int:
    if dataset.parts:
        return min(map(fold_count, dataset.parts))
    if dataset.held_out:
        return 1
    if (path := dataset.root / "splits_final.json").exists():
        return len(folds) if isinstance(folds := read_json(path), list) and folds else 1
    return FOLDS if len(dataset.cases) == 1 else min(FOLDS, len(set((dataset.groups.values()) or dataset.cases)))


def _shuffled(count: int) -> list[int]:
    return np.random.RandomState(_NNUNET_SEED).permutation(count).tolist()


def _require_fold(fold: int, count: int, what: str) -> None:
    if not 0 <= fold < count:
        raise InputError(f"There is no fold {fold} among the {count} {what}. Give 0 to {count - 1}, or all.")


def _from_file(dataset: Dataset, fold: int) -> Split:
    path = dataset.root / "splits_final.json"
    try:
        folds = TypeAdapter(list[_Listed]).validate_python(read_json(path))
    except ValidationError as error:
        raise InputError(f'{path}: must be a list of {{"train": [names], "val": [names]}}.') from error
    _require_fold(fold, len(folds), f"folds in {path}")
    train, validation = (
        sorted({dataset.prefix + name for name in side}) for side in (folds[fold].train, folds[fold].val)
    )
    if unknown := [name for name in train + validation if name not in dataset.cases]:
        raise InputError(f"{path}: names cases that have no files: {format_list(unknown)}. Correct or remove the file.")
    if not train or not validation:
        raise InputError(f"{path}: fold {fold} needs cases under both train and val. To hold none out, use --fold all.")
    how = f"fold {fold} of splits_final.json"
    given = Split(tuple(dataset.cases[n] for n in train), tuple(dataset.cases[n] for n in validation), how)
    if shared := set(train) & set(validation):
        return replace(
            given, how=f"{how}, where {len(shared)} validation case(s) also train, which flatters the scores"
        )
    return _noting_shared_patients(given, dataset)


def _in_slabs(case: Case, fold: int) -> Split:
    """By its shape alone."""
    start, stop = fold / FOLDS, (fold + 1) / FOLDS
    (held_out,) = slab_of(case, start, stop)
    how = f"one case, cut in space: {held_out.name.rpartition('_')[2]} is held out"
    return Split((*slab_of(case, 0, start), *slab_of(case, stop, 1)), (held_out,), how)


def _in_space(case: Case, label: Volume, fold: int, ignore: int | None) -> Split:
    """Holds out a slab with a fifth of the foreground, across the axis where that hides the fewest whole classes."""
    orientation = canonical(label, extent_dims(label))  # so that the stored order does not change the cut
    mask = orientation.apply(label).array[0]
    values = [value for value in unique_values(mask) if value != ignore] or [0]
    foreground = mask != (0 if 0 in values else values[0])
    if ignore is not None:
        foreground &= mask != ignore
    extents = [box for value in values if len(values) <= _MOST_EXTENTS and (box := bounding_box(mask == value))]
    options = []
    for axis, length in enumerate(mask.shape):
        profile = foreground.sum(tuple(a for a in range(mask.ndim) if a != axis)).cumsum()
        cuts = [0, *np.searchsorted(profile, profile[-1] * np.arange(1, FOLDS) / FOLDS, "right").tolist(), length]
        start, stop = cuts[fold], cuts[fold + 1]
        if 0 < stop - start < length:
            hidden = sum(start <= box.start[axis] and box.stop[axis] <= stop for box in extents)
            options.append((hidden, -length, axis, start, stop))
    if not options:
        raise InputError(f"{case.label}: holds too little foreground to keep a part for validation. Use --fold all.")
    *_, axis, start, stop = min(options)
    letter, stored, length = "zyx"[axis - mask.ndim], orientation.order[axis], mask.shape[axis]

    def part(low: int, high: int) -> Case:
        span = (length - high, length - low) if stored in orientation.flipped else (low, high)
        return replace(case, name=f"{case.name}_{letter}{low}-{high}", box=Box.of(label.shape).along(stored, *span))

    train = tuple(part(low, high) for low, high in ((0, start), (stop, length)) if low < high)
    return Split(train, (part(start, stop),), f"one case, cut in space: {start} to {stop} along {letter} is held out")
