"""Open a data set: find its cases, check their headers, determine the task and how to read them, and split them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from segwright.choices import nest_settings
from segwright.data.case import Case, Dataset
from segwright.data.images.channel_files import order_files_of_cases
from segwright.data.images.stacks import check_stacks
from segwright.data.labels.files import OverlapFound, enable_overlap
from segwright.data.labels.missing import infer_drawn_classes
from segwright.data.labels.scribble_conventions import open_scribbles
from segwright.data.layouts.datasets import apply_drawn_classes, find_dataset, find_scribbles
from segwright.data.layouts.merging import merge_datasets
from segwright.data.object_classes import guess_from_class_maps
from segwright.data.reader import CaseReader, check_headers
from segwright.data.splits.chunks import Chunks, cut_into_chunks, is_large
from segwright.data.splits.folds import Split, split_dataset
from segwright.data.splits.patients import group_by_patient, restore_patient_groups
from segwright.data.task_guess import guess_from_files, guess_from_masks
from segwright.data.task_labels import find_labels
from segwright.errors import Faults, InputError, format_list
from segwright.interop.pytc.files import DatasetFiles
from segwright.logs import log
from segwright.planning.checksums import Checksums
from segwright.planning.plan import DataProfile
from segwright.planning.settings import Settings, expand_axes
from segwright.planning.training_images import KnownImage
from segwright.runs.job import Job
from segwright.runs.run_folder import RunRecord

_MIN_CHUNKS = 4
_SECONDS_PER_CHUNK = 10
_STEPS_PER_CHUNK = 50


@dataclass
class OpenData:
    """The cases whose names and headers passed the checks, ready to be read."""

    dataset: Dataset
    dims: int
    reader: CaseReader
    chunks: Chunks


@dataclass
class Source(OpenData):
    """A job's opened data, with its split into training and validation cases."""

    job: Job
    split: Split = field(init=False)
    checksums: Checksums = field(default_factory=Checksums)

    def resplit(self, **changes: Any) -> None:
        """Apply `changes` to the data set's fields, and split its cases."""
        self.dataset = replace(self.dataset, **changes)
        hold_back = bool(self.job.settings.get("dendrites.enabled")) and not self.dataset.named_split
        self.split = split_dataset(self.dataset, self.job.fold, self.reader.read_mask, self.chunks, hold_back=hold_back)

    def identify(self, case: Case, voxel_checksum: str | None = None) -> KnownImage:
        """Return the checksums that identify a case's image, with its box if the case is part of a larger image."""
        box = (case.box.start, case.box.stop) if case.box else None
        voxel_checksums = [voxel_checksum] if voxel_checksum and not case.box else []
        return KnownImage(checksums=(self.checksums.hash_image(case), *voxel_checksums), box=box)


def open_source(
    job: Job, record: RunRecord | None = None, *, patients: Mapping[str, str] | None = None, overlap: bool = False
) -> Source:
    """Find and split the job's cases, or raise with all the errors in their names and headers.

    With a run's `record`, they are read and split as when it started. `patients` are groups that were found earlier.
    """
    affordable = job.budget.amount / (_STEPS_PER_CHUNK if job.budget.steps else _SECONDS_PER_CHUNK)
    settings: Settings = {"chunks.most": min(max(round(affordable), _MIN_CHUNKS), Chunks().most)}
    settings |= {key: value for key, value in job.settings.items() if value is not None}
    if record:
        settings |= record.reading
        patients = record.patients
    if overlap:
        settings["overlap"] = True
    try:
        faults = Faults()
        opened = open_data(job.data, settings, faults, job.config.files, resumed=record.data if record else None)
        faults.refuse()
        for error in opened.dataset.left_out:
            log.warning("%s Its case is left out.", error)
        if patients is None:
            dataset = group_by_patient(opened.dataset, job.data[0])
        else:
            dataset = restore_patient_groups(opened.dataset, patients)
        source = Source(dataset, opened.dims, opened.reader, opened.chunks, job)
        source.resplit(named_split=record.named_split if record and record.named_split else dataset.named_split)
        return source
    except OverlapFound:
        return open_source(job, record, patients=patients, overlap=True)


def open_data(
    data: Sequence[Path],
    settings: Settings,
    faults: Faults,
    files: DatasetFiles | None = None,
    *,
    keep: bool = True,
    resumed: DataProfile | None = None,
) -> OpenData:
    """Return the cases in these folders, with a reader for them. Errors in single cases are collected in `faults`.

    `files` are listed in a configuration, and replace the folder's layout. With `keep`, the reader may cache decoded
    cases. The data of a `resumed` run is read as it was when that run started.
    """
    task = settings.get("task")
    target = settings.get("target")
    threshold = settings.get("threshold")
    dataset = None
    if len(data) > 1:
        if target or settings.get("soft_labels") or (task and not find_labels(task).is_dense):
            raise InputError("Only data sets of hard masks can be merged. Put these cases in one folder.")
    elif not files and data[0].exists():
        if task:
            dataset = find_labels(task).find(data[0], target, faults)
        else:
            dataset, task = guess_from_files(data[0], target, faults)
    dataset = dataset or _find_masks(data, settings, faults, files, resumed)

    description = dataset.description
    cases = dataset.cases
    if not resumed or resumed.reading.version > 1:
        file_names = resumed.reading.file_names if resumed else ()
        cases = order_files_of_cases(cases, description.channel_names or file_names)
    valid, dims = check_headers(cases.values(), faults)
    check_stacks(valid, trusted=bool(settings.get("spacing") or files or resumed))
    valid.sort(key=lambda case: case.name)

    chunk_settings = expand_axes({key: value for key, value in settings.items() if key.startswith("chunks.")}, dims)
    chunk_settings = nest_settings(chunk_settings).get("chunks", {})
    needs_chunks = (not task or find_labels(task).can_be_chunked) and any(map(is_large, valid))
    chunks = Chunks(**{"enabled": bool(chunk_settings.get("grid") or needs_chunks)} | chunk_settings)

    if description.soft and description.ignore is not None:
        raise InputError(f"{dataset.root}: has an ignore label or valid masks, which soft_labels cannot go with.")
    # Merged sets name all their values, so nothing is guessed for them.
    if all(case.masks for case in valid) and not dataset.parts and threshold is None and not description.soft:
        parts = cut_into_chunks(valid, chunks, training=False) if chunks.enabled else valid
        description = replace(description, learnt=frozenset(resumed.labels.values if resumed else ()))
        task = task or guess_from_class_maps(case.label for case in valid)
        description, task = guess_from_masks([(part.label, part.box) for part in parts], description, task)

    dataset = replace(dataset, cases={case.name: case for case in valid}, description=description)
    trust_grid = settings.get("trust_grid", False)
    reader = CaseReader(task or "semantic", dataset, threshold=threshold, trust_grid=trust_grid, can_keep=keep)
    return OpenData(replace(dataset, description=reader.labels.describe(dataset)), dims, reader, chunks)


def _find_masks(
    data: Sequence[Path], settings: Settings, faults: Faults, files: DatasetFiles | None, resumed: DataProfile | None
) -> Dataset:
    """Return the cases of one or more folders of masks as one data set, with the label settings applied."""
    task = settings.get("task")
    are_objects = bool(task and find_labels(task).numbers_objects)
    learnt = [structure.name for structure in resumed.labels.structures] if resumed else []
    selection = settings.get("structures", ())
    is_soft = settings.get("soft_labels", False)
    is_binary = is_soft or settings.get("threshold") is not None
    if selection and (is_binary or are_objects or files or len(data) > 1):
        raise InputError("structures is for the named classes of one data set, without a threshold. Leave it out.")
    scribbles = [None if files else find_scribbles(path, settings.get("scribbles")) for path in data]
    if any(scribbles) and (len(data) > 1 or is_binary or selection or settings.get("overlap")):
        raise InputError("scribbles/ is for one data set, without threshold, soft_labels, structures or overlap.")
    find = partial(find_dataset, faults=faults, learnt=learnt, selection=selection, scribbles=scribbles[0])
    find = partial(find, prefers_scribbles=bool(settings.get("scribbles")))
    parts = [files.dataset(path) if files else find(path, object_masks=are_objects or not task) for path in data]
    is_complete = is_binary or are_objects or settings.get("partial_labels") is False
    takes_missing_as_absent = resumed and resumed.reading.version == 1
    if not (is_complete or takes_missing_as_absent or any(scribbles)):
        parts = [_decide_on_missing_structures(part, faults) for part in parts]
    for key in ("threshold", "ignore", "overlap"):
        if len(parts) > 1 and settings.get(key) not in (None, False):
            raise InputError(
                f"{key} cannot be set for several data sets. Their masks cannot overlap, "
                "and each names its ignore label in its dataset.json."
            )
    dataset = merge_datasets(parts) if len(parts) > 1 else parts[0]

    description = dataset.description
    ignore = settings.get("ignore")
    if ignore is not None:
        description = description.ignoring(ignore)
    overlap = settings.get("overlap")
    if are_objects and (overlap or description.paint):
        raise InputError("Objects cannot overlap, or form regions. Give labels with one id for each object.")
    if overlap:
        description = enable_overlap(description)
    elif are_objects or overlap is False:
        description = replace(description, overlap=False)
    if is_binary:
        description = replace(description.merge_classes(), soft=is_soft)
    if is_complete:
        dataset = _treat_as_fully_annotated(dataset)
    dataset = replace(dataset, description=description)
    if scribbles[0]:
        dataset = open_scribbles(dataset, scribbles[0], faults, are_objects=are_objects if task else None)
    if dataset.unlabelled_images:
        names = format_list(sorted(dataset.unlabelled_images))
        log.info("%d image(s) have no label, and do not count as negatives: %s.", len(dataset.unlabelled_images), names)
    return dataset


def _decide_on_missing_structures(dataset: Dataset, faults: Faults) -> Dataset:
    with faults.collect():
        labels = {name: case.label for name, case in dataset.cases.items()}
        return apply_drawn_classes(replace(dataset, description=infer_drawn_classes(dataset.description, labels)))
    return dataset


def _treat_as_fully_annotated(dataset: Dataset) -> Dataset:
    cases = {name: replace(case, drawn=None) for name, case in dataset.cases.items()}
    return replace(dataset, cases=cases, parts=tuple(map(_treat_as_fully_annotated, dataset.parts)))
