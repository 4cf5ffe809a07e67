"""Grouping the cases by patient, so that no patient is on both sides of a split."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from segwright.data.case import Dataset
from segwright.data.case_table import is_table, lists_files, names_by_row
from segwright.data.patient_names import implied_patients, is_date, stated_patient
from segwright.data.table import Table, read_table
from segwright.errors import format_list
from segwright.volumes.formats.names import format_name, stem

_PATIENT_COLUMN = re.compile(
    r"((patient|subject|participant|person|volunteer|donor|animal|mouse|pat|pt|u?subj)"
    r"[\W_]*(id|no|nr|num|number|name|code)?|pid|mrn|(medical_record|hospital|nhs)_(id|no|number))[\W_]*"
)
_SHARE_OF_MERGED_CELLS = 0.25
_NO_PATIENT = re.compile(r"anon\D*|unknown|none|null|n/?a|nan|removed|[-_?0]*", re.IGNORECASE)
log = logging.getLogger(__name__)


def with_patients(dataset: Dataset, data: Path) -> Dataset:
    """The data set with its cases grouped by patient, unless the user has grouped them. `data` is as it was given.

    A column of patients decides alone for the cases that it covers. Otherwise DICOM's headers and the names both count.
    """
    if dataset.parts:
        parts = tuple(with_patients(part, part.root) for part in dataset.parts)
        groups = {name: group for part in parts for name, group in part.groups.items()}
        return replace(dataset, parts=parts, groups=groups)
    if len(dataset.cases) < 2:
        return dataset
    listed = _from_table(dataset, data)
    if dataset.groups:
        if len({(patient, dataset.groups[name]) for name, patient in listed.items()}) == len(set(listed.values())):
            return dataset
        log.info("The column group parts a patient's cases, as a study's arms may. The patients decide the split.")
        dataset = replace(dataset, groups={})
    sources = {"the table of cases": listed}
    if listed.keys() != dataset.cases.keys():
        stated = _stated_in_names(dataset)
        sources["their DICOM headers"] = _from_dicom(dataset)
        sources["their names"] = stated | _implied_by(_names(dataset, without=stated), dataset)
        sources["their folders"] = _implied_by(_folders(dataset, without=stated), dataset)
    return grouped(dataset, sources)


def patient_ids(dataset: Dataset, data: Path) -> dict[str, str]:
    """The patient of each case whose table, DICOM header or name states one. Another data set may state the same."""
    return _stated_in_names(dataset) | _from_dicom(dataset) | _from_table(dataset, data)


def grouped(dataset: Dataset, sources: Mapping[str, Mapping[str, str]]) -> Dataset:
    """The data set in groups, where any of the named sources gives several cases one patient."""
    sources = {name: patients for name, patients in sources.items() if len(set(patients.values())) < len(patients)}
    groups = _joined(dataset.cases, sources.values())
    members: dict[str, list[str]] = defaultdict(list)
    for name, group in groups.items():
        members[group].append(name)
    if len(members) == len(groups):
        return dataset
    if len(members) == 1:
        log.warning(
            "By %s, all cases are of one patient. The scores then say nothing of other patients.", " and ".join(sources)
        )
        return dataset
    log.info(
        "Patients: %d in %d cases, by %s; for instance, %s are one. To group them otherwise, give a cases.csv with the "
        "columns case and group.",
        len(members),
        len(groups),
        " and ".join(sources),
        format_list(next(names for names in members.values() if len(names) > 1), 3),
    )
    return replace(dataset, groups=groups, by_patient=True)


def with_stored_patients(dataset: Dataset, patients: Mapping[str, str]) -> Dataset:
    """The data set with the groups that a run began with, whatever `with_patients` would find today."""
    if dataset.parts:
        parts = tuple(with_stored_patients(part, patients) for part in dataset.parts)
        return replace(dataset, parts=parts, groups=dataset.groups | dict(patients))
    if patients.keys().isdisjoint(dataset.cases):
        return dataset
    return replace(dataset, groups={name: patients.get(name, name) for name in dataset.cases}, by_patient=True)


def found_patients(dataset: Dataset) -> dict[str, str]:
    """The groups that `with_patients` found. Each is named after its first case, and so shows no patient's ID."""
    parts = dataset.parts or (dataset,)
    return {name: group for part in parts if part.by_patient for name, group in part.groups.items()}


def patients_in(table: Table, names: Mapping[int, str]) -> dict[str, str]:
    """The patient of each case whose row gives one. `names` has the case of each row."""
    columns = [index for index, name in enumerate(table.columns) if _PATIENT_COLUMN.fullmatch(name)]
    if not columns:
        return {}
    cells = {number: " ".join(row[columns[0]].casefold().split()) for number, row in table.rows.items()}
    filled = [cell for cell in cells.values() if cell]
    if len(set(filled)) == len(filled) <= (1 - _SHARE_OF_MERGED_CELLS) * len(cells):
        # A spreadsheet saves merged cells so: each patient stands only in the first of their rows.
        for above, number in pairwise(list(cells)):
            cells[number] = cells[number] or cells[above]
    patients = {name: cells[number] for number, name in names.items()}
    return {name: patient for name, patient in patients.items() if not _is_blank(patient)}


def _is_blank(patient: str) -> bool:
    return patient != "0" and bool(_NO_PATIENT.fullmatch(patient))


def _from_table(dataset: Dataset, data: Path) -> dict[str, str]:
    path = data if is_table(data) else dataset.root / "cases.csv"
    table = read_table(path, _PATIENT_COLUMN.fullmatch) if path.is_file() else None
    if table is None:
        return {}
    options = [{number: row[index] for number, row in table.rows.items()} for index in range(len(table.columns))]
    options += [{number: stem(Path(cell)) for number, cell in option.items()} for option in options]
    if lists_files(path):
        options.append(names_by_row(path))
    named = [
        {number: dataset.prefix + name for number, name in option.items() if dataset.prefix + name in dataset.cases}
        for option in options
    ]
    return patients_in(table, max(named, key=lambda names: len(set(names.values()))))


def _from_dicom(dataset: Dataset) -> dict[str, str]:
    cases = [case for case in dataset.cases.values() if format_name(case.images[0]) == "dicom"]
    if not cases:
        return {}
    from segwright.volumes.formats.dicom import patient_id  # pydicom is slow to import

    patients = {case.name: patient_id(case.images[0]) or "" for case in cases}
    patients = {name: patient for name, patient in patients.items() if not _is_blank(patient)}
    is_placeholder = len(set(patients.values())) == 1  # anonymisers often give all the same ID
    return {} if is_placeholder else patients


def _stated_in_names(dataset: Dataset) -> dict[str, str]:
    folders = _folders(dataset)
    patients = {name: stated_patient(own) or stated_patient(folders[name]) for name, own in _names(dataset).items()}
    return {name: f"patient {patient}" for name, patient in patients.items() if patient}


def _names(dataset: Dataset, without: Collection[str] = ()) -> dict[str, str]:
    """Each case's name as it was before any merging."""
    return {name: name.removeprefix(dataset.prefix) for name in dataset.cases if name not in without}


def _folders(dataset: Dataset, without: Collection[str] = ()) -> dict[str, str]:
    """The folder of each case's image, below the one that they all share. A folder named by a date is a visit."""
    parents = {name: case.images[0].absolute().parent for name, case in dataset.cases.items()}
    shared = len(os.path.commonprefix([parent.parts for parent in parents.values()]))  # noqa: RUF071 (of whole parts)
    return {
        name: "/".join("visit" if is_date(part) else part for part in parent.parts[shared:])
        for name, parent in parents.items()
        if name not in without
    }


def _implied_by(texts: Mapping[str, str], dataset: Dataset) -> dict[str, str]:
    """The patients that a text for each case implies."""
    keys = implied_patients(set(texts.values()))
    patients = {name: keys[text] for name, text in texts.items() if keys.get(text)}
    return {} if _are_classes(patients, dataset) else patients


def _are_classes(groups: Mapping[str, str], dataset: Dataset) -> bool:
    """Whether the names begin with the class of a whole image, as in `0_001` and `1_001`, and not with a patient."""
    marks = {name: dataset.cases[name].marks for name in groups}
    pairs = {(groups[name], own.names) for name, own in marks.items() if own is not None and len(own) == 1}
    groups_of_a_class = Counter(names for _, names in pairs)
    return len(groups_of_a_class) > 1 and max(groups_of_a_class.values()) == 1


def _joined(names: Collection[str], sources: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """For each name, the first of those that some chain of shared patients links it to."""
    parents = {name: name for name in sorted(names)}

    def first(name: str) -> str:
        while parents[name] != name:
            name = parents[name]
        return name

    for patients in sources:
        met: dict[str, str] = {}
        for name, patient in sorted(patients.items()):
            earlier, later = sorted((first(name), first(met.setdefault(patient, name))))
            parents[later] = earlier
    return {name: first(name) for name in parents}
