"""Which images trained the model that a run starts from."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from segwright.data.case import Case, Dataset
from segwright.data.images import read_image
from segwright.data.patient_names import stated_patient
from segwright.data.patients import patient_ids
from segwright.data.splits import Split, fold_count, split
from segwright.errors import Faults, InputError, format_list
from segwright.inference.preprocessor import PlanPreprocessor
from segwright.interop.nnunet.folder import ModelFolder, find_folder
from segwright.logs import silence_log
from segwright.planning.checksums import Checksums
from segwright.planning.provenance import KnownImage, Provenance, voxel_checksum
from segwright.runs.leaks import known_image
from segwright.runs.opening import Opened, open_data
from segwright.runs.run_folder import RunFolder, RunRecord
from segwright.runs.starting import ModelStart
from segwright.runs.warm_start import WarmStart
from segwright.storage.text import read_json
from segwright.volumes.formats import read

_UNKNOWN = Provenance(is_complete=False)
_BOX_IN_A_NAME = re.compile(r"(_[zyx]\d+-\d+)+$")
log = logging.getLogger(__name__)


def provenance_of_start(
    start: WarmStart | None, data: Path, opened: Opened, planned: Split, checksums: Checksums
) -> Provenance:
    """A model records its own. Failing that, it is worked out from the run or the nnU-Net folder that holds it.

    Pre-training sees no labels, so its images may be held out.
    """
    if not isinstance(start, ModelStart):
        return Provenance()
    recipe = start.model.preprocessor
    recorded = recipe.data.provenance if isinstance(recipe, PlanPreprocessor) else None
    record = _record_beside(start.path)
    if record:
        earlier = _data_of(record)
        provenance = recorded or _from_names(record, earlier.cases if earlier else {}, opened, planned, checksums)
        return _with_same_patients(provenance, _trained_patients(record, earlier), data, opened.dataset, checksums)
    if recorded:
        return recorded
    nnunet = find_folder(start.path, None, None)
    return _from_nnunet(nnunet, start, opened.dataset, checksums) if nnunet else _UNKNOWN


def _record_beside(path: Path) -> RunRecord | None:
    """That of the run which holds a model: its folder, its first fold, or the folder above its checkpoints."""
    places = [path.parent.parent] if path.parent.name == "checkpoints" else [path, path / "fold_0"]
    return next((folder.read_record() for folder in map(RunFolder, places) if folder.record.is_file()), None)


def _trained_patients(record: RunRecord, earlier: Dataset | None) -> set[str]:
    """The stated patients of a run's training cases. No model holds them, since they may identify people."""
    if earlier is None:
        return {f"patient {patient}" for patient in map(stated_patient, record.train) if patient}
    patients = patient_ids(earlier, Path(record.data_folder))
    return {patients[name] for name in record.train if name in patients}


def _with_same_patients(
    provenance: Provenance, trained: Collection[str], data: Path, dataset: Dataset, checksums: Checksums
) -> Provenance:
    """Counts other images of the trained patients as trained, unless that leaves none to hold out.

    Two studies may both call their patients 1, 2 and 3, so a match of all patients is no proof.
    """
    patients = patient_ids(dataset, data)
    namesakes = {name for name, patient in patients.items() if patient in trained}
    known = provenance.trained_checksums
    proven = {patients[name] for name in namesakes if checksums.of_image(dataset.cases[name]) in known}
    doubted = sorted(name for name in namesakes if patients[name] not in proven)
    if doubted and len(namesakes) == len(dataset.cases):
        log.warning(
            "%s: the starting model has trained on other images of patients with the same names. If they are the same "
            "people, the scores flatter the model. For honest scores, add other patients.",
            format_list(doubted),
        )
        return provenance.model_copy(update={"is_complete": False})
    images = (known_image(dataset.cases[name], checksums) for name in doubted)
    return provenance.model_copy(update={"trained": (*provenance.trained, *images)})


def _from_names(
    record: RunRecord, earlier: Mapping[str, Case], opened: Opened, planned: Split, checksums: Checksums
) -> Provenance:
    """Looks each name up in that run's data. Where that is gone, a case of the same name is taken to be the same."""
    current = opened.dataset.cases
    boxes = {case.name: case.box for case in planned.cases}

    def images(names: tuple[str, ...]) -> tuple[KnownImage, ...]:
        found = []
        for name in names:
            whole = name if name in earlier or name in current else _BOX_IN_A_NAME.sub("", name)
            case = earlier.get(whole) or current.get(whole)
            if case is None:
                continue
            of_voxels = None
            if name in current and checksums.of_image(case) != checksums.of_image(current[name]):  # perhaps converted
                of_voxels = voxel_checksum(read_image(case.images, trust_grid=True), record.data.dims)
            found.append(known_image(replace(case, box=boxes.get(name)), checksums, of_voxels))
        return tuple(found)

    return Provenance(trained=images(record.train), held_out=images(record.validation), is_complete=not record.init)


def _data_of(record: RunRecord) -> Dataset | None:
    """None if the run's data has been moved, or has become something else."""
    try:
        with silence_log(True):
            settings = record.settings | record.reading
            return open_data([Path(record.data_folder)], settings, Faults(), resumed=record.data).dataset
    except InputError:
        return None


def _from_nnunet(folder: ModelFolder, start: ModelStart, dataset: Dataset, checksums: Checksums) -> Provenance:
    """nnU-Net names no cases. Data with as many as it had, and with the same classes, is taken to be its own."""
    described = read_json(folder.root / "dataset.json")
    classes = {structure.name: structure.values for structure in start.model.labels.structures}
    if described.get("numTraining") != len(dataset.cases) or classes != dataset.description.classes:
        return _UNKNOWN
    ungrouped = replace(dataset, groups={}, by_patient=False)
    fold = folder.folds[0]
    held_out: tuple[Case, ...] = ()
    if fold != "all" and int(fold) < fold_count(ungrouped) and len(dataset.cases) > 1:
        held_out = split(ungrouped, int(fold), lambda case: read(case.label)).validation
    return Provenance(
        trained=tuple(known_image(case, checksums) for case in dataset.cases.values() if case not in held_out),
        held_out=tuple(known_image(case, checksums) for case in held_out),
    )
