"""Keep out of a run's validation whatever its model has trained on, in this run or in the one it starts from."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from segwright.data.case import Case, Dataset, NamedSplit
from segwright.data.description import name_key
from segwright.data.splits.folds import Split, count_folds, select_fold
from segwright.errors import format_list
from segwright.planning.checksums import Checksums
from segwright.planning.training_images import KnownImage, TrainingImages
from segwright.runs.job import Job

log = logging.getLogger(__name__)


def identify_image(case: Case, checksums: Checksums, voxel_checksum: str | None = None) -> KnownImage:
    """Return the checksums by which a model remembers a case's image, with its box if the case is a part of one."""
    box = (case.box.start, case.box.stop) if case.box else None
    voxel_checksums = [voxel_checksum] if voxel_checksum and not case.box else []
    return KnownImage(checksums=(checksums.hash_image(case), *voxel_checksums), box=box)


def _find_shared(images: Mapping[Case, KnownImage], others: Iterable[KnownImage]) -> set[Case]:
    """Return the cases that share voxels with any of the other images."""
    by_checksum: dict[str, list[KnownImage]] = defaultdict(list)
    for other in others:
        for checksum in other.checksums:
            by_checksum[checksum].append(other)
    return {
        case
        for case, image in images.items()
        if any(image.overlaps(other) for checksum in image.checksums for other in by_checksum[checksum])
    }


def extend_provenance(split: Split, images: Mapping[Case, KnownImage], start: TrainingImages) -> TrainingImages:
    """Return the provenance of a model that trains on the split, and starts from one with the provenance `start`."""
    return TrainingImages(
        trained=tuple(dict.fromkeys((*start.trained, *(images[case] for case in split.train)))),
        held_out=tuple(dict.fromkeys((*start.held_out, *(images[case] for case in split.validation)))),
        is_complete=start.is_complete,
    )


def exclude_copies(split: Split, images: Mapping[Case, KnownImage]) -> NamedSplit | None:
    """Return the split without the training cases that are copies of a validation image, or None if it has none.

    A copy in which other classes are drawn stays: it gives no answer away, and may be the only case of its own.
    """
    if any(case.box for case in split.cases) or not set(split.train).isdisjoint(split.validation):
        return None
    copies: set[Case] = set()
    for drawn in {case.drawn for case in split.validation}:
        sharing = {case: images[case] for case in split.train if _share_a_class(case.drawn, drawn)}
        copies |= _find_shared(sharing, (images[case] for case in split.validation if case.drawn == drawn))
    if not copies:
        return None
    validation = tuple(case.name for case in split.validation)
    if 2 * len(copies) > len(split.train):
        how = f"{split.how}; most training images are copies of the validation images, so the scores flatter the model"
        return NamedSplit(train=tuple(case.name for case in split.cases), validation=validation, how=how)
    log.info(
        "%s: is a copy of a validation image, and so does not train.", format_list(sorted(case.name for case in copies))
    )
    train = tuple(case.name for case in split.train if case not in copies)
    return NamedSplit(train=train, validation=validation, how=split.how)


def _share_a_class(drawn: Collection[str] | None, other: Collection[str] | None) -> bool:
    return drawn is None or other is None or not set(map(name_key, drawn)).isdisjoint(map(name_key, other))


def hold_out_new_patients(
    job: Job, dataset: Dataset, split: Split, images: Mapping[Case, KnownImage], start: TrainingImages
) -> NamedSplit | None:
    """Return a split that holds out no patient who trained the starting model, or None if `split` is one already.

    It holds out what is left of the given fold, and what that model held out. A cross-validation divides the cases
    that are new to that model among its folds.
    """
    trained_cases = _find_shared(images, start.trained)
    if job.fold == "all" or not trained_cases:
        return None
    whole_name = _whole_names(dataset, split.cases)
    group_of = {name: dataset.groups.get(name, name) for name in sorted(set(whole_name.values()))}

    def groups(cases: Iterable[Case]) -> set[str]:
        return {group_of[whole_name[case]] for case in cases}

    def names(chosen: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name, group in group_of.items() if group in chosen)

    everyone = set(group_of.values())
    planned = groups(split.validation)
    new_groups = everyone - groups(trained_cases)
    is_cut_in_space = not planned.isdisjoint(groups(split.train)) and any(case.box for case in split.validation)
    if is_cut_in_space and trained_cases.isdisjoint(split.validation):
        return None
    if not is_cut_in_space and planned <= new_groups and not job.each_fold:
        return None
    if job.each_fold:
        count = count_folds(dataset)
        held_out = select_fold(new_groups, job.fold, count) if len(new_groups) >= count else set()
    else:
        held_out = new_groups & (planned | groups(_find_shared(images, start.held_out))) or select_fold(new_groups, 0)
    if not held_out:
        log.warning(
            "The starting model has trained on these cases, so too few are left to hold out, and the scores flatter "
            "the model. For honest scores, add new cases, or start from a model that held some out."
        )
        how = "the starting model has trained on the scored cases, so the scores flatter the model"
        return NamedSplit(train=names(everyone), validation=names(planned), how=how)
    log.info(
        "The starting model has trained on %d of the %d cases, or on their patients. None of those is held out.",
        len(names(everyone - new_groups)),
        len(group_of),
    )
    how = "cases that the starting model has not trained on"
    return NamedSplit(train=names(everyone - held_out), validation=names(held_out), how=how)


def _whole_names(dataset: Dataset, cases: Iterable[Case]) -> dict[Case, str]:
    """Return for each case the name of the one that it is a part of, or else its own."""
    by_files = {(case.images, case.label): name for name, case in dataset.cases.items()}
    return {case: by_files[case.images, case.label] if case.box else case.name for case in cases}
