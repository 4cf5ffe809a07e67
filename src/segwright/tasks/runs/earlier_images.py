"""Which images trained the model that a run starts from."""

import re
from dataclasses import replace
from pathlib import Path

from segwright.datasets.case import Case, Dataset
from segwright.datasets.images import read_image
from segwright.datasets.splits import Split, fold_count, split
from segwright.errors import Faults, InputError
from segwright.inference.recipe import OwnRecipe
from segwright.interop.nnunet.folder import Folder, find_folder
from segwright.planning.provenance import KnownImage, Provenance, voxel_checksum
from segwright.pretraining.fine_tuning import PretrainedStart
from segwright.reports.notes import silenced
from segwright.storage.text import read_json
from segwright.tasks.opening import Opened, open_data
from segwright.tasks.runs.checksums import Checksums
from segwright.tasks.runs.leaks import known_image
from segwright.tasks.runs.run_folder import RunFolder, RunRecord
from segwright.tasks.runs.starting import Start
from segwright.volumes.formats import read

_UNKNOWN = Provenance(is_complete=False)
_BOX_IN_A_NAME = re.compile(r"(_[zyx]\d+-\d+)+$")


def provenance_of_start(
    start: Start | PretrainedStart | None, opened: Opened, planned: Split, checksums: Checksums
) -> Provenance:
    """A model records its own. Failing that, it is worked out from the run or the nnU-Net folder that holds it.

    Pre-training sees no labels, so its images may be held out.
    """
    if not isinstance(start, Start):
        return Provenance()
    recipe = start.model.recipe
    if isinstance(recipe, OwnRecipe) and recipe.data.provenance:
        return recipe.data.provenance
    path = start.path
    places = [path.parent.parent] * (path.parent.name == "checkpoints") if path.is_file() else [path, path / "fold_0"]
    for folder in map(RunFolder, places):
        if folder.record.is_file():
            return _from_names(folder.read_record(), opened, planned, checksums)
    nnunet = find_folder(path, None, None)
    return _from_nnunet(nnunet, start, opened.dataset, checksums) if nnunet else _UNKNOWN


def _from_names(record: RunRecord, opened: Opened, planned: Split, checksums: Checksums) -> Provenance:
    """Looks each name up in that run's data. Where that is gone, a case of the same name is taken to be the same."""
    earlier = _cases_of(record)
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


def _cases_of(record: RunRecord) -> dict[str, Case]:
    """Empty if the run's data has been moved, or has become something else."""
    try:
        with silenced(True):
            return open_data([Path(record.data_folder)], record.settings | record.reading, Faults()).dataset.cases
    except InputError:
        return {}


def _from_nnunet(folder: Folder, start: Start, dataset: Dataset, checksums: Checksums) -> Provenance:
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
