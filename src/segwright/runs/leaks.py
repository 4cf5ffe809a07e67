"""Keep images that the model was trained on, in this run or before `--init`, out of the validation set."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from segwright.data.case import Case, Dataset, NamedSplit
from segwright.data.description import name_key
from segwright.data.images.loading import read_image
from segwright.data.splits.folds import Split, count_folds, select_fold, split_dataset
from segwright.data.splits.patient_names import parse_patient_id
from segwright.data.splits.patients import find_patient_ids
from segwright.errors import Faults, InputError, format_list
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.interop.nnunet.folder import find_folder
from segwright.logs import log, silence_log
from segwright.planning.training_images import KnownImage, TrainingImages, voxel_checksum
from segwright.runs.opening import Source, open_data
from segwright.runs.run_folder import RunFolder, RunRecord
from segwright.runs.starting import ModelStart, WarmStart
from segwright.storage.text import read_json
from segwright.volumes.reading import read

_UNKNOWN = TrainingImages(is_complete=False)
_BOX_IN_A_NAME = re.compile(r"(_[zyx]\d+-\d+)+$")


def _find_matches(images: Mapping[Case, KnownImage], others: Iterable[KnownImage]) -> set[Case]:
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


def exclude_copies(split: Split, images: Mapping[Case, KnownImage]) -> NamedSplit | None:
    """Return the split without the training cases that are copies of a validation image, or None if it has none."""
    if any(case.box for case in split.cases) or not set(split.train).isdisjoint(split.validation):
        return None
    copies: set[Case] = set()
    # A copy with other classes annotated is kept: it leaks no labels, and may be the only case with those classes.
    for drawn in {case.drawn for case in split.validation}:
        sharing = {case: images[case] for case in split.train if _share_a_class(case.drawn, drawn)}
        copies |= _find_matches(sharing, (images[case] for case in split.validation if case.drawn == drawn))
    if not copies:
        return None
    validation = tuple(case.name for case in split.validation)
    if 2 * len(copies) > len(split.train):
        how = f"{split.how}; most training images are copies of the validation images, so the scores flatter the model"
        return NamedSplit(train=tuple(case.name for case in split.cases), validation=validation, how=how)
    names = sorted(case.name for case in copies)
    log.info("%s: is a copy of a validation image, and so does not train.", format_list(names))
    train = tuple(case.name for case in split.train if case not in copies)
    return NamedSplit(train=train, validation=validation, how=split.how)


def _share_a_class(drawn: Collection[str] | None, other: Collection[str] | None) -> bool:
    return drawn is None or other is None or not set(map(name_key, drawn)).isdisjoint(map(name_key, other))


def hold_out_new_patients(
    source: Source, images: Mapping[Case, KnownImage], start: TrainingImages
) -> NamedSplit | None:
    """Return a split that validates on no training patient of the starting model, or None if no change is needed.

    It validates on that model's validation cases and, unless the data has all of those, on the requested fold's unseen
    cases. A cross-validation divides the unseen cases among its folds.
    """
    job = source.job
    split = source.split
    trained_cases = _find_matches(images, start.trained)
    if job.fold == "all" or not trained_cases:
        return None
    by_files = {(case.images, case.label): name for name, case in source.dataset.cases.items()}
    whole_name = {case: by_files[case.images, case.label] if case.box else case.name for case in split.cases}
    group_of = {name: source.dataset.groups.get(name, name) for name in sorted(set(whole_name.values()))}

    def groups(cases: Iterable[Case]) -> set[str]:
        return {group_of[whole_name[case]] for case in cases}

    def names(chosen: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name, group in group_of.items() if group in chosen)

    all_groups = set(group_of.values())
    planned = groups(split.validation)
    new_groups = all_groups - groups(trained_cases)
    is_cut_in_space = not planned.isdisjoint(groups(split.train)) and any(case.box for case in split.validation)
    if is_cut_in_space and trained_cases.isdisjoint(split.validation):
        return None
    earlier = _find_matches(images, start.held_out)
    is_kept = bool(earlier) and len(earlier) >= len(start.held_out) and groups(earlier) <= new_groups
    is_kept &= not (job.each_fold or is_cut_in_space or source.dataset.held_out)
    if not is_cut_in_space and not job.each_fold and (planned == groups(earlier) if is_kept else planned <= new_groups):
        return None
    if is_kept:  # so that the scores can be compared, and every added label trains
        held_out = groups(earlier)
    elif job.each_fold:
        count = count_folds(source.dataset)
        held_out = select_fold(new_groups, job.fold, count) if len(new_groups) >= count else set()
    else:
        held_out = new_groups & (planned | groups(earlier)) or select_fold(new_groups, 0)
    if not held_out:
        log.warning(
            "The starting model has trained on these cases, so too few are left to hold out, and the scores flatter "
            "the model. For honest scores, add new cases, or start from a model that held some out."
        )
        how = "the starting model has trained on the scored cases, so the scores flatter the model"
        return NamedSplit(train=names(all_groups), validation=names(planned), how=how)
    trained = f"{len(names(all_groups - new_groups))} of the {len(group_of)} cases"
    log.info("The starting model has trained on %s, or on their patients. None of those is held out.", trained)
    how = "cases that the starting model has not trained on"
    return NamedSplit(train=names(all_groups - held_out), validation=names(held_out), how=how)


def find_provenance(start: WarmStart | None, source: Source) -> TrainingImages:
    """Return the starting model's training and validation images.

    They are read from the model if it records them, or else inferred from its run folder or nnU-Net folder.
    Pre-training sees no labels, so its images may be used for validation.
    """
    if not isinstance(start, ModelStart):
        return TrainingImages()
    preprocessor = start.model.preprocessor
    recorded = preprocessor.data.provenance if isinstance(preprocessor, PlanPreprocessor) else None
    path = start.path
    for root in [path.parent.parent] if path.parent.name == "checkpoints" else [path, path / "fold_0"]:
        if RunFolder(root).record.is_file():
            record = RunFolder(root).read_record()
            earlier = _open_earlier_data(record)
            provenance = recorded or _infer_from_names(record, earlier.cases if earlier else {}, source)
            return _add_same_patients(provenance, record, earlier, source)
    return recorded or _infer_from_nnunet(start, source)


def _add_same_patients(
    provenance: TrainingImages, record: RunRecord, earlier: Dataset | None, source: Source
) -> TrainingImages:
    """Mark other images of that run's training patients as trained on, unless no validation case would remain.

    Models do not store patient names, since these may identify people.
    Two studies may both call their patients 1, 2 and 3, so a match of all patients is no proof.
    """
    if earlier is None:
        trained = {f"patient {patient}" for patient in map(parse_patient_id, record.train) if patient}
    else:
        patient_ids = find_patient_ids(earlier, Path(record.data_folder))
        trained = {patient_ids[name] for name in record.train if name in patient_ids}
    dataset = source.dataset
    patients = find_patient_ids(dataset, source.job.data[0])
    namesakes = {name for name, patient in patients.items() if patient in trained}
    known = provenance.trained_checksums
    proven = {patients[name] for name in namesakes if source.checksums.hash_image(dataset.cases[name]) in known}
    suspected = sorted(name for name in namesakes if patients[name] not in proven)
    if suspected and len(namesakes) == len(dataset.cases):
        log.warning(
            "%s: the starting model has trained on other images of patients with the same names. If they are the same "
            "people, the scores flatter the model. For honest scores, add other patients.",
            format_list(suspected),
        )
        return provenance.model_copy(update={"is_complete": False})
    images = (source.identify(dataset.cases[name]) for name in suspected)
    return provenance.model_copy(update={"trained": (*provenance.trained, *images)})


def _infer_from_names(record: RunRecord, earlier: Mapping[str, Case], source: Source) -> TrainingImages:
    """Identify that run's images by case name. If its data is gone, a current case of the same name is used."""
    current = source.dataset.cases
    boxes = {case.name: case.box for case in source.split.cases}
    hash_image = source.checksums.hash_image

    def identify(names: tuple[str, ...]) -> tuple[KnownImage, ...]:
        found = []
        for name in names:
            whole = name if name in earlier or name in current else _BOX_IN_A_NAME.sub("", name)
            case = earlier.get(whole) or current.get(whole)
            if case is None:
                continue
            voxels = None
            if name in current and hash_image(case) != hash_image(current[name]):  # perhaps converted
                voxels = voxel_checksum(read_image(case.images, trust_grid=True), record.data.dims)
            found.append(source.identify(replace(case, box=boxes.get(name)), voxels))
        return tuple(found)

    trained = identify(record.train)
    return TrainingImages(trained=trained, held_out=identify(record.validation), is_complete=not record.init)


def _open_earlier_data(record: RunRecord) -> Dataset | None:
    """Return the run's data set, or None if it has been moved or can no longer be opened."""
    try:
        with silence_log(True):
            settings = record.settings | record.reading
            return open_data([Path(record.data_folder)], settings, Faults(), resumed=record.data).dataset
    except InputError:
        return None


def _infer_from_nnunet(start: ModelStart, source: Source) -> TrainingImages:
    """Infer an nnU-Net model's unlisted cases, assuming that data of the same size and classes is its data."""
    folder = find_folder(start.path, None, None)
    if not folder:
        return _UNKNOWN
    dataset = source.dataset
    described = read_json(folder.root / "dataset.json")
    classes = {structure.name: structure.values for structure in start.model.labels.structures}
    if described.get("numTraining") != len(dataset.cases) or classes != dataset.description.classes:
        return _UNKNOWN
    ungrouped = replace(dataset, groups={}, by_patient=False)
    fold = folder.folds[0]
    held_out: tuple[Case, ...] = ()
    if fold != "all" and int(fold) < count_folds(ungrouped) and len(dataset.cases) > 1:
        held_out = split_dataset(ungrouped, int(fold), lambda case: read(case.label)).validation
    trained = [case for case in dataset.cases.values() if case not in held_out]
    return TrainingImages(trained=tuple(map(source.identify, trained)), held_out=tuple(map(source.identify, held_out)))
