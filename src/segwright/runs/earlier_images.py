"""Find out which images trained the model that a run starts from."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from segwright.data.case import Case, Dataset
from segwright.data.images.loading import read_image
from segwright.data.splits.folds import Split, count_folds, split_dataset
from segwright.data.splits.patient_names import parse_patient_id
from segwright.data.splits.patients import find_patient_ids
from segwright.errors import Faults, InputError, format_list
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.interop.nnunet.folder import ModelFolder, find_folder
from segwright.logs import silence_log
from segwright.planning.checksums import Checksums
from segwright.planning.training_images import KnownImage, TrainingImages, voxel_checksum
from segwright.runs.leaks import identify_image
from segwright.runs.opening import OpenData, open_data
from segwright.runs.run_folder import RunFolder, RunRecord
from segwright.runs.starting import ModelStart
from segwright.runs.warm_start import WarmStart
from segwright.storage.text import read_json
from segwright.volumes.reading import read

_UNKNOWN = TrainingImages(is_complete=False)
_BOX_IN_A_NAME = re.compile(r"(_[zyx]\d+-\d+)+$")
log = logging.getLogger(__name__)


def find_provenance(
    start: WarmStart | None, data: Path, opened: OpenData, current_split: Split, checksums: Checksums
) -> TrainingImages:
    """Return the images that the starting model trained on and held out.

    A model records them. Failing that, they are worked out from the run or the nnU-Net folder that holds it.
    Pre-training sees no labels, so its images may be held out.
    """
    if not isinstance(start, ModelStart):
        return TrainingImages()
    preprocessor = start.model.preprocessor
    recorded = preprocessor.data.provenance if isinstance(preprocessor, PlanPreprocessor) else None
    record = _find_run_record(start.path)
    if record:
        earlier = _open_earlier_data(record)
        provenance = recorded or _infer_from_names(
            record, earlier.cases if earlier else {}, opened, current_split, checksums
        )
        return _add_same_patients(provenance, _trained_patients(record, earlier), data, opened.dataset, checksums)
    if recorded:
        return recorded
    nnunet = find_folder(start.path, None, None)
    return _infer_from_nnunet(nnunet, start, opened.dataset, checksums) if nnunet else _UNKNOWN


def _find_run_record(path: Path) -> RunRecord | None:
    """Look in a model's folder, in its first fold, or in the folder above its checkpoints."""
    folders = [path.parent.parent] if path.parent.name == "checkpoints" else [path, path / "fold_0"]
    return next((folder.read_record() for folder in map(RunFolder, folders) if folder.record.is_file()), None)


def _trained_patients(record: RunRecord, earlier: Dataset | None) -> set[str]:
    """Return the stated patients of a run's training cases. No model holds them, since they may identify people."""
    if earlier is None:
        return {f"patient {patient}" for patient in map(parse_patient_id, record.train) if patient}
    patients = find_patient_ids(earlier, Path(record.data_folder))
    return {patients[name] for name in record.train if name in patients}


def _add_same_patients(
    provenance: TrainingImages, trained: Collection[str], data: Path, dataset: Dataset, checksums: Checksums
) -> TrainingImages:
    """Count other images of the trained patients as trained, unless that leaves none to hold out.

    Two studies may both call their patients 1, 2 and 3, so a match of all patients is no proof.
    """
    patients = find_patient_ids(dataset, data)
    namesakes = {name for name, patient in patients.items() if patient in trained}
    known = provenance.trained_checksums
    proven = {patients[name] for name in namesakes if checksums.hash_image(dataset.cases[name]) in known}
    suspected = sorted(name for name in namesakes if patients[name] not in proven)
    if suspected and len(namesakes) == len(dataset.cases):
        log.warning(
            "%s: the starting model has trained on other images of patients with the same names. If they are the same "
            "people, the scores flatter the model. For honest scores, add other patients.",
            format_list(suspected),
        )
        return provenance.model_copy(update={"is_complete": False})
    images = (identify_image(dataset.cases[name], checksums) for name in suspected)
    return provenance.model_copy(update={"trained": (*provenance.trained, *images)})


def _infer_from_names(
    record: RunRecord, earlier: Mapping[str, Case], opened: OpenData, current_split: Split, checksums: Checksums
) -> TrainingImages:
    """Look each name up in that run's data. Where that is gone, a case of the same name is taken to be the same."""
    current = opened.dataset.cases
    boxes = {case.name: case.box for case in current_split.cases}

    def identify(names: tuple[str, ...]) -> tuple[KnownImage, ...]:
        found = []
        for name in names:
            whole = name if name in earlier or name in current else _BOX_IN_A_NAME.sub("", name)
            case = earlier.get(whole) or current.get(whole)
            if case is None:
                continue
            voxels = None
            if name in current and checksums.hash_image(case) != checksums.hash_image(
                current[name]
            ):  # perhaps converted
                voxels = voxel_checksum(read_image(case.images, trust_grid=True), record.data.dims)
            found.append(identify_image(replace(case, box=boxes.get(name)), checksums, voxels))
        return tuple(found)

    return TrainingImages(
        trained=identify(record.train), held_out=identify(record.validation), is_complete=not record.init
    )


def _open_earlier_data(record: RunRecord) -> Dataset | None:
    """Return None if the run's data has been moved, or has become something else."""
    try:
        with silence_log(True):
            settings = record.settings | record.reading
            return open_data([Path(record.data_folder)], settings, Faults(), resumed=record.data).dataset
    except InputError:
        return None


def _infer_from_nnunet(
    folder: ModelFolder, start: ModelStart, dataset: Dataset, checksums: Checksums
) -> TrainingImages:
    """nnU-Net names no cases. Data with as many as it had, and with the same classes, is taken to be its own."""
    described = read_json(folder.root / "dataset.json")
    classes = {structure.name: structure.values for structure in start.model.labels.structures}
    if described.get("numTraining") != len(dataset.cases) or classes != dataset.description.classes:
        return _UNKNOWN
    ungrouped = replace(dataset, groups={}, by_patient=False)
    fold = folder.folds[0]
    held_out: tuple[Case, ...] = ()
    if fold != "all" and int(fold) < count_folds(ungrouped) and len(dataset.cases) > 1:
        held_out = split_dataset(ungrouped, int(fold), lambda case: read(case.label)).validation
    return TrainingImages(
        trained=tuple(identify_image(case, checksums) for case in dataset.cases.values() if case not in held_out),
        held_out=tuple(identify_image(case, checksums) for case in held_out),
    )
