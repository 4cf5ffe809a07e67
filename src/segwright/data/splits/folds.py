"""Split a data set into training and validation cases."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import BaseModel

from segwright.data.case import Case, Dataset
from segwright.data.labels.values import unique_values
from segwright.data.splits.chunks import Chunks, cut_into_chunks, cut_slab
from segwright.errors import InputError, format_list
from segwright.logs import log
from segwright.storage.text import read_json, read_json_as
from segwright.volumes.box import Box, bounding_box
from segwright.volumes.orientation import canonical_orientation, count_dims
from segwright.volumes.volume import Volume

Fold = int | Literal["all"]
_ReadLabel = Callable[[Case], Volume]
FOLDS = 5
_SPLITS_FILE = "splits_final.json"
_NNUNET_SEED = 12345
_MAX_FOLD_ALL_VALIDATION = 5


@dataclass(frozen=True)
class Split:
    """The training and the validation cases of one fold."""

    train: tuple[Case, ...]
    validation: tuple[Case, ...]
    how: str  # how the cases were chosen, in words for the user
    is_ungrouped: bool = False  # whether each case is assumed to be a different patient, since no groups are known

    @property
    def cases(self) -> tuple[Case, ...]:
        return tuple(dict.fromkeys(self.train + self.validation))


class _StoredFold(BaseModel, defer_build=True):
    train: list[str]
    val: list[str]


def split_dataset(
    dataset: Dataset, fold: Fold, read_label: _ReadLabel, chunks: Chunks | None = None, *, hold_back: bool = False
) -> Split:
    """Return a fold's training and validation cases, cut into chunks if those are enabled.

    `read_label` is used to split a single case spatially. With `hold_back`, the fold `all` keeps a few for validation.
    """

    def cut_case(case: Case, fold: int) -> Split:
        if not (chunks and chunks.enabled):
            return _cut_by_foreground(case, read_label(case), fold, dataset.description.ignore)
        (validation,) = cut_slab(case, fold / FOLDS, (fold + 1) / FOLDS)  # it is too large to read whole
        train = (*cut_slab(case, 0, fold / FOLDS), *cut_slab(case, (fold + 1) / FOLDS, 1))
        return Split(train, (validation,), f"one case, cut in space: {validation.name.rpartition('_')[2]} is held out")

    split = _hold_back_few(dataset, cut_case) if hold_back and fold == "all" else _split_cases(dataset, fold, cut_case)
    if not (chunks and chunks.enabled):
        return split
    train = cut_into_chunks(split.train, chunks, training=True)
    if fold == "all" and not hold_back:
        return replace(split, train=train, validation=_sample_cases(train))
    return replace(split, train=train, validation=cut_into_chunks(split.validation, chunks, training=False))


def count_folds(dataset: Dataset) -> int:
    """Return the number of folds that a data set has."""
    if dataset.parts:
        return min(map(count_folds, dataset.parts))
    if dataset.held_out:
        return 1
    path = dataset.root / _SPLITS_FILE
    if path.exists():
        folds = read_json(path)
        return len(folds) if isinstance(folds, list) and folds else 1
    return FOLDS if len(dataset.cases) == 1 else min(FOLDS, len(set(dataset.groups.values() or dataset.cases)))


def select_fold(names: Collection[str], fold: int, count: int = FOLDS) -> set[str]:
    """Return the names in nnU-Net's validation set for `fold`, out of `count` folds."""
    ordered = sorted(names)
    return {ordered[index] for index in np.array_split(_permute(len(ordered)), count)[fold]}


def _split_cases(dataset: Dataset, fold: Fold, cut_case: Callable[[Case, int], Split]) -> Split:
    cases = tuple(dataset.cases.values())
    named = dataset.named_split
    if named:
        split = _select_cases(dataset, named.train, named.validation, named.how)
        return replace(split, is_ungrouped=len(cases) > 1 and not dataset.groups and not dataset.parts)
    if fold == "all":
        how = "all cases train; the scores come from a few of them, so they flatter the model"
        return Split(cases, _sample_cases(cases), how)
    if dataset.parts:
        splits = [_split_cases(part, fold, cut_case) for part in dataset.parts]
        train = tuple(case for split in splits for case in split.train)
        validation = tuple(case for split in splits for case in split.validation)
        return Split(train, validation, "in each data set, " + format_list(dict.fromkeys(s.how for s in splits)))
    if dataset.held_out:
        _require_fold(fold, 1, "split that the configuration names")
        others = [name for name in dataset.cases if name not in dataset.held_out]
        return _check_user_split(dataset, others, dataset.held_out, "as the configuration names")
    if (dataset.root / _SPLITS_FILE).exists():
        return _read_fold(dataset, fold)
    if len(cases) == 1:
        _require_fold(fold, FOLDS, "parts of the one case")
        return cut_case(cases[0], fold)
    return _split_groups(dataset, fold)


def _split_groups(dataset: Dataset, fold: int) -> Split:
    groups = dataset.groups or {name: name for name in dataset.cases}
    sizes = Counter(groups.values())
    if len(sizes) == 1:
        raise InputError(f"{dataset.root}: its table of cases has one group, so none can be held out. Use --fold all.")
    _require_fold(fold, min(FOLDS, len(sizes)), "folds")
    validation = select_fold(sizes, fold)
    if dataset.by_patient:
        how = f"fold {fold}, by patient"
        if len(sizes) < FOLDS:  # one of a few patients may have most cases, so fold 0 validates the smallest
            validation = {sorted(sorted(sizes), key=sizes.__getitem__)[fold]}
    else:
        how = f"fold {fold} by the groups in the table of cases" if dataset.groups else f"nnU-Net's fold {fold}"
    return replace(_make_split(dataset, groups, validation, how), is_ungrouped=not dataset.groups)


def _hold_back_few(dataset: Dataset, cut_case: Callable[[Case, int], Split]) -> Split:
    if len(dataset.cases) == 1:
        return cut_case(next(iter(dataset.cases.values())), 0)
    groups = {name: dataset.groups.get(name, name) for name in dataset.cases}  # a merged set may have none
    if len(set(groups.values())) == 1:
        groups = {name: name for name in groups}
    names = sorted(set(groups.values()))
    count = min(max(len(names) // 10, 1), _MAX_FOLD_ALL_VALIDATION)
    validation = {names[index] for index in _permute(len(names))[:count]}
    size = sum(group in validation for group in groups.values())
    return _make_split(dataset, groups, validation, f"{size} case(s) held back to decide on growth; all others train")


def _make_split(dataset: Dataset, groups: Mapping[str, str], validation: Collection[str], how: str) -> Split:
    train = tuple(case for name, case in dataset.cases.items() if groups[name] not in validation)
    return Split(train, tuple(case for name, case in dataset.cases.items() if groups[name] in validation), how)


def _select_cases(dataset: Dataset, train: Iterable[str], validation: Iterable[str], how: str) -> Split:
    find_case = dataset.cases.get
    return Split(tuple(filter(None, map(find_case, train))), tuple(filter(None, map(find_case, validation))), how)


def _check_user_split(dataset: Dataset, train: Collection[str], validation: Collection[str], how: str) -> Split:
    """Return a user-defined split. Its description notes any case or patient in both training and validation."""
    in_both = set(train) & set(validation)
    trained_groups = set(map(dataset.groups.get, train)) - {None}
    related = [name for name in validation if dataset.groups.get(name) in trained_groups]
    if in_both:
        how += f", where {len(in_both)} validation case(s) also train, which flatters the scores"
    elif related:
        unit = "patient" if dataset.by_patient else "group"
        how += f", where {len(related)} validation case(s) have their {unit} in training, which flatters the scores"
        message = "The given split holds out %s, but other cases of the same %s train, which flatters the scores. %s"
        log.warning(message, format_list(related), unit, f"Put all of a {unit}'s cases on one side, or give no split.")
    return _select_cases(dataset, train, validation, how)


def _read_fold(dataset: Dataset, fold: int) -> Split:
    path = dataset.root / _SPLITS_FILE
    folds = read_json_as(path, list[_StoredFold], 'It must be a list of {"train": [names], "val": [names]}.')
    _require_fold(fold, len(folds), f"folds in {path}")
    train = sorted({dataset.prefix + name for name in folds[fold].train})
    validation = sorted({dataset.prefix + name for name in folds[fold].val})
    unknown = [name for name in train + validation if name not in dataset.cases]
    if unknown:
        raise InputError(f"{path}: names cases that have no files: {format_list(unknown)}. Correct or remove the file.")
    if not train or not validation:
        raise InputError(f"{path}: fold {fold} needs cases under both train and val. To hold none out, use --fold all.")
    return _check_user_split(dataset, train, validation, f"fold {fold} of {_SPLITS_FILE}")


def _sample_cases(cases: tuple[Case, ...]) -> tuple[Case, ...]:
    return tuple(cases[index] for index in sorted(_permute(len(cases))[:_MAX_FOLD_ALL_VALIDATION]))


def _permute(count: int) -> list[int]:
    return np.random.RandomState(_NNUNET_SEED).permutation(count).tolist()


def _require_fold(fold: int, count: int, what: str) -> None:
    if not 0 <= fold < count:
        raise InputError(f"There is no fold {fold} among the {count} {what}. Give 0 to {count - 1}, or all.")


def _cut_by_foreground(case: Case, label: Volume, fold: int, ignore: int | None) -> Split:
    """Validate on a slab with a fifth of the foreground, on the axis that removes the fewest classes from training."""
    orientation = canonical_orientation(label, count_dims(label))  # so that the stored order does not change the cut
    mask = orientation.apply(label).array[0]
    values = [value for value in unique_values(mask) if value != ignore] or [0]
    foreground = mask != (0 if 0 in values else values[0])
    if ignore is not None:
        foreground &= mask != ignore
    class_boxes = [bounding_box(mask == value) for value in values if len(values) <= 255]
    candidates = []
    for axis, length in enumerate(mask.shape):
        cumulative = foreground.sum(tuple(other for other in range(mask.ndim) if other != axis)).cumsum()
        cuts = [0, *np.searchsorted(cumulative, cumulative[-1] * np.arange(1, FOLDS) / FOLDS, "right").tolist(), length]
        start, stop = cuts[fold : fold + 2]
        if 0 < stop - start < length:
            hidden = sum(start <= box.start[axis] and box.stop[axis] <= stop for box in class_boxes if box)
            candidates.append((hidden, -length, axis, start, stop))
    if not candidates:
        raise InputError(f"{case.label}: holds too little foreground to keep a part for validation. Use --fold all.")
    *_, axis, start, stop = min(candidates)
    letter = "zyx"[axis - mask.ndim]
    stored_axis = orientation.order[axis]
    length = mask.shape[axis]

    def make_slab(low: int, high: int) -> Case:
        span = (length - high, length - low) if stored_axis in orientation.flipped else (low, high)
        box = Box.of(label.shape).along(stored_axis, *span)
        return replace(case, name=f"{case.name}_{letter}{low}-{high}", box=box)

    train = tuple(make_slab(low, high) for low, high in ((0, start), (stop, length)) if low < high)
    how = f"one case, cut in space: {start} to {stop} along {letter} is held out"
    return Split(train, (make_slab(start, stop),), how)
