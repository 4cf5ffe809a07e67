"""Read a job's labelled texts, and split them."""

from collections.abc import Mapping
from dataclasses import dataclass

from segwright.data.case import Case, Dataset
from segwright.data.description import Description, class_spellings, name_key
from segwright.data.image_labels import read_label_column
from segwright.data.splits.folds import Split, split_dataset
from segwright.data.splits.patients import group_cases, read_patient_column
from segwright.data.table import read_group_column
from segwright.errors import Faults, InputError, format_list
from segwright.runs.job import Job
from segwright.texts.records import is_json_lines, name_rows, read_records
from segwright.volumes.reading import read


@dataclass(frozen=True)
class Texts:
    """Each case's text and class, by its name, and the split of the cases."""

    texts: Mapping[str, str]
    classes: Mapping[str, str]
    split: Split
    by_patient: bool


def is_text_job(job: Job) -> bool:
    """Return whether the job's data is texts, and not images."""
    return bool(job.settings.get("field")) or any(map(is_json_lines, job.data))


def read_texts(job: Job, *, find_patients: bool) -> Texts:
    """Return the labelled texts in the job's file. With `find_patients`, a column of patients groups the split."""
    (path,) = job.data
    table, texts = read_records(path, job.settings.get("field"))
    names = {row: name for row, name in name_rows(table).items() if row in texts}
    faults = Faults()
    labels = read_label_column(table, job.settings.get("target"), names, faults)
    faults.refuse()
    spellings = class_spellings([label.value for label in labels.values()], path)
    if len(spellings) < 2:
        raise InputError(
            f"{path}: all texts are of the class {format_list(spellings.values())}, so there is nothing to tell apart."
        )
    cases = {name: Case(name, (), path) for name in sorted(labels)}
    dataset = Dataset(path.parent, cases, Description(), read_group_column(table, names, cases))
    if find_patients and not dataset.groups:
        labelled = {row: name for row, name in names.items() if name in cases}
        dataset = group_cases(dataset, {"the table": read_patient_column(table, labelled)})
    return Texts(
        texts={name: texts[row] for row, name in names.items()},
        classes={name: spellings[name_key(label.value)] for name, label in labels.items()},
        split=split_dataset(dataset, job.fold, lambda case: read(case.label)),
        by_patient=dataset.by_patient,
    )
