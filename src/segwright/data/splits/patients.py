"""Find each case's patient in a table, DICOM header or name, so no patient is in both training and validation."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from segwright.data.case import Dataset
from segwright.data.layouts.case_table import has_image_column, is_table, read_case_names
from segwright.data.naming import strip_common_folder
from segwright.data.splits.patient_names import infer_patients, is_date, parse_patient_id
from segwright.data.table import Table, read_table
from segwright.errors import format_list
from segwright.logs import log
from segwright.volumes.formats.names import format_name, stem

Patients = dict[str, str]  # the patient of each case, by the case's name
_PATIENT_COLUMN = re.compile(
    r"((patient|subject|participant|person|volunteer|donor|animal|mouse|pat|pt|u?subj)"
    r"[\W_]*(id|no|nr|num|number|name|code)?|pid|mrn|(medical_record|hospital|nhs)_(id|no|number))[\W_]*"
)
_NO_PATIENT = re.compile(r"(?!0\Z)(anon\D*|unknown|none|null|n/?a|nan|removed|[-_?0]*)", re.IGNORECASE)  # 0 is an ID


def group_by_patient(dataset: Dataset, data: Path) -> Dataset:
    """Return the data set grouped by patient, unless `data` already defines groups that keep patients together."""
    if dataset.parts:
        parts = tuple(group_by_patient(part, part.root) for part in dataset.parts)
        groups = {name: group for part in parts for name, group in part.groups.items()}
        return replace(dataset, parts=parts, groups=groups)
    if len(dataset.cases) < 2:
        return dataset
    listed = read_table_patients(dataset, data)
    if dataset.groups:
        if len({(patient, dataset.groups[name]) for name, patient in listed.items()}) == len(set(listed.values())):
            return dataset
        log.info("The column group separates a patient's cases, as study arms may. The split is by patient instead.")
        dataset = replace(dataset, groups={})
    sources = {"the table of cases": listed}
    if listed.keys() != dataset.cases.keys():  # a column of patients that covers all cases decides alone
        explicit = _parse_explicit_patients(dataset)
        names = {name: name.removeprefix(dataset.prefix) for name in dataset.cases}
        sources["their DICOM headers"] = _read_dicom_patients(dataset)
        sources["their names"] = explicit | _infer_other_patients(names, explicit, dataset)
        sources["their folders"] = _infer_other_patients(_describe_folders(dataset), explicit, dataset)
    return group_cases(dataset, sources)


def find_patient_ids(dataset: Dataset, data: Path) -> Patients:
    """Return the explicit patient IDs from the table, DICOM headers or names, to compare with other data sets."""
    return _parse_explicit_patients(dataset) | _read_dicom_patients(dataset) | read_table_patients(dataset, data)


def group_cases(dataset: Dataset, sources: Mapping[str, Patients]) -> Dataset:
    """Return the data set with cases grouped if any source assigns them the same patient. Keys name the sources."""
    sources = {name: patients for name, patients in sources.items() if len(set(patients.values())) < len(patients)}
    groups = _connect_cases(dataset.cases, sources.values())
    members = defaultdict(list)
    for name, group in groups.items():
        members[group].append(name)
    if len(members) == len(groups):
        return dataset
    evidence = " and ".join(sources)
    if len(members) == 1:
        log.warning("By %s, all cases are of one patient. The scores then say nothing of other patients.", evidence)
        return dataset
    example = format_list(next(names for names in members.values() if len(names) > 1), 3)
    remedy = "To group them otherwise, give a cases.csv with the columns case and group."
    message = "Patients: %d in %d cases, by %s; for instance, %s are one. %s"
    log.info(message, len(members), len(groups), evidence, example, remedy)
    return replace(dataset, groups=groups, by_patient=True)


def restore_patient_groups(dataset: Dataset, patients: Mapping[str, str]) -> Dataset:
    """Return the data set with the groups that a run began with, whatever `group_by_patient` would find."""
    if dataset.parts:
        parts = tuple(restore_patient_groups(part, patients) for part in dataset.parts)
        return replace(dataset, parts=parts, groups=dataset.groups | dict(patients))
    if patients.keys().isdisjoint(dataset.cases):
        return dataset
    return replace(dataset, groups={name: patients.get(name, name) for name in dataset.cases}, by_patient=True)


def list_patient_groups(dataset: Dataset) -> Patients:
    """Return the groups that `group_by_patient` found. Each is named after its first case, so no ID is exposed."""
    parts = dataset.parts or (dataset,)
    return {name: group for part in parts if part.by_patient for name, group in part.groups.items()}


def read_patient_column(table: Table, names: Mapping[int, str]) -> Patients:
    """Return the patient of each case whose row has a patient ID. `names` maps row numbers to case names."""
    column = next(filter(_PATIENT_COLUMN.fullmatch, table.columns), None)
    if column is None:
        return {}
    index = table.columns.index(column)
    cells = {number: " ".join(row[index].casefold().split()) for number, row in table.rows.items()}
    filled = list(filter(None, cells.values()))
    if len(set(filled)) == len(filled) <= 0.75 * len(cells):
        # Spreadsheets save merged cells this way: each patient appears only in the first of their rows.
        for above, number in pairwise(cells):
            cells[number] = cells[number] or cells[above]
    return _drop_unknown({name: cells[number] for number, name in names.items()})


def _drop_unknown(patients: Patients) -> Patients:
    return {name: patient for name, patient in patients.items() if not _NO_PATIENT.fullmatch(patient)}


def read_table_patients(dataset: Dataset, data: Path) -> Patients:
    """Return the patients that a table gives for the data set's cases."""
    path = data if is_table(data) else dataset.root / "cases.csv"
    table = read_table(path, _PATIENT_COLUMN.fullmatch) if path.is_file() else None
    if table is None:
        return {}
    # Any column may identify the cases, by name or by file. Use the column that identifies the most.
    columns = [{number: row[index] for number, row in table.rows.items()} for index in range(len(table.columns))]
    columns += [{number: stem(Path(cell)) for number, cell in column.items()} for column in columns]
    if has_image_column(path):
        columns.append(read_case_names(path))
    names = {name.removeprefix(dataset.prefix): name for name in dataset.cases}
    candidates = [{number: names[cell] for number, cell in column.items() if cell in names} for column in columns]
    return read_patient_column(table, max(candidates, key=lambda found: len(set(found.values()))))


def _read_dicom_patients(dataset: Dataset) -> Patients:
    cases = [case for case in dataset.cases.values() if format_name(case.images[0]) == "dicom"]
    if not cases:
        return {}
    from segwright.volumes.formats.dicom import read_patient_id  # pydicom is slow to import

    patients = _drop_unknown({case.name: read_patient_id(case.images[0]) or "" for case in cases})
    return patients if len(set(patients.values())) > 1 else {}  # anonymisers often give all the same ID


def _parse_explicit_patients(dataset: Dataset) -> Patients:
    patients = {}
    for name, folder in _describe_folders(dataset).items():
        patient = parse_patient_id(name.removeprefix(dataset.prefix)) or parse_patient_id(folder)
        if patient:
            patients[name] = f"patient {patient}"
    return patients


def _describe_folders(dataset: Dataset) -> dict[str, str]:
    """Return each case's image folder, relative to the common folder. Dates are replaced by `visit`."""
    paths = strip_common_folder([case.images[0].absolute() for case in dataset.cases.values()])
    folders = ["/".join("visit" if is_date(part) else part for part in path.parent.parts) for path in paths]
    return dict(zip(dataset.cases, folders, strict=True))


def _infer_other_patients(texts: Mapping[str, str], explicit: Patients, dataset: Dataset) -> Patients:
    """Return the patients inferred from each case's text, for the cases without an explicit patient ID."""
    texts = {name: text for name, text in texts.items() if name not in explicit}
    keys = infer_patients(set(texts.values()))
    patients = {name: keys[text] for name, text in texts.items() if keys.get(text)}
    # Names may begin with the class of a whole image, as `0_001` and `1_001` do, and not with a patient.
    pairs = {(patient, dataset.cases[name].class_names) for name, patient in patients.items()}
    patients_by_class = Counter(classes for _, classes in pairs if len(classes) == 1)
    are_classes = len(patients_by_class) > 1 and max(patients_by_class.values()) == 1
    return {} if are_classes else patients


def _connect_cases(names: Collection[str], sources: Iterable[Patients]) -> dict[str, str]:
    """Map each case to the first case that it is linked to through shared patients, by union-find."""
    parents = {name: name for name in sorted(names)}

    def find_root(name: str) -> str:
        while parents[name] != name:
            name = parents[name]
        return name

    for patients in sources:
        first_cases: dict[str, str] = {}
        for name, patient in sorted(patients.items()):
            earlier, later = sorted((find_root(name), find_root(first_cases.setdefault(patient, name))))
            parents[later] = earlier
    return {name: find_root(name) for name in parents}
