"""Read a job's labelled texts, split them, and sample batches of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from segwright.data.case import Case, Dataset
from segwright.data.description import Description, class_spellings, name_key
from segwright.data.image_labels import read_label_column
from segwright.data.splits.folds import Split, split_dataset
from segwright.data.splits.patients import group_cases, read_patient_column
from segwright.data.table import read_group_column
from segwright.errors import Faults, InputError, format_list
from segwright.randomness import generator
from segwright.runs.job import Job
from segwright.sampling.batch import Batch, Target, to_device
from segwright.texts.model import TextRecord
from segwright.texts.records import is_json_lines, name_rows, read_records
from segwright.texts.vocabulary import Vocabulary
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
        raise InputError(f"{path}: all texts are of the class {format_list(spellings.values())}. Give two or more.")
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


class TextStream:
    """Batches of random windows of word pieces, sampled with replacement. `balance` oversamples rare classes."""

    def __init__(
        self, job: Job, data: Texts, classifier: TextRecord, cases: Sequence[Case], samples: int, balance: float = 0
    ) -> None:
        self._job = job
        self._samples = samples
        self._length = classifier.transformer.words
        self._vocabulary = Vocabulary(classifier.tokenizer)
        self._names = [case.name for case in cases]
        self._encoded = [self._vocabulary.encode(data.texts[name]) for name in self._names]
        one_hot = [[data.classes[name] == other for other in classifier.classes] for name in self._names]
        self._labels = np.array(one_hot, np.float32)
        weights = (self._labels @ self._labels.sum(0)).astype(float) ** -balance
        self._probabilities = weights / weights.sum()

    def batch(self, step: int, rank: int, world: int) -> Batch:
        """Return this rank's part of the step's batch, with the inputs `tokens` and `attended`."""
        rng = generator(self._job.seed, "texts", step)
        chosen = rng.choice(len(self._names), self._samples, p=self._probabilities)[rank::world]
        windows = []
        for index, position in zip(chosen, rng.random(self._samples)[rank::world], strict=True):
            starts = max(self._encoded[index].shape[1] - self._length, 0) + 1
            windows.append(self._vocabulary.window(self._encoded[index], int(position * starts), self._length))
        tokens, words = to_device(np.stack(windows, 1), self._job.device)
        values = to_device(self._labels[chosen][..., None], self._job.device)
        return Batch(
            inputs={"tokens": tokens, "attended": words >= 0},
            targets={"classes": Target(values, torch.ones_like(values[:, :1]))},
            cases=tuple(self._names[index] for index in chosen),
        )
