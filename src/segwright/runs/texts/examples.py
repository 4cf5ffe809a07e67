"""Labelled texts, and batches of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from segwright.data.case import Case, Dataset
from segwright.data.description import Description, name_key
from segwright.data.marked_layout import class_names, classes_in
from segwright.data.patients import grouped, patients_in
from segwright.data.splits import Split, split
from segwright.data.table import groups_in
from segwright.data.texts import is_json_lines, names_of, read_records
from segwright.data.vocabulary import Vocabulary
from segwright.errors import Faults, InputError, format_list
from segwright.randomness import generator
from segwright.runs.job import Job
from segwright.sampling.batch import Batch, Target
from segwright.sampling.transfer import to_device
from segwright.volumes.box import Array
from segwright.volumes.formats import read


def is_of_texts(job: Job) -> bool:
    return bool(job.settings.get("field")) or any(map(is_json_lines, job.data))


@dataclass(frozen=True)
class Texts:
    texts: Mapping[str, str]
    classes: Mapping[str, str]
    split: Split
    by_patient: bool

    @staticmethod
    def of(job: Job, *, finds_patients: bool) -> "Texts":
        (path,), faults = job.data, Faults()
        table, texts = read_records(path, job.settings.get("field"))
        names = {number: name for number, name in names_of(table).items() if number in texts}
        marks = classes_in(table, job.settings.get("target"), names, faults).marks
        faults.refuse()
        spellings = class_names([own.names[0] for own in marks.values()], path)
        if len(spellings) < 2:
            raise InputError(
                f"{path}: all texts are of the class {format_list(spellings.values())}, so there is nothing to tell apart."
            )
        cases = {name: Case(name, (), path) for name in sorted(marks)}
        dataset = Dataset(path.parent, cases, Description(), groups_in(table, names, cases))
        if finds_patients and not dataset.groups:
            labelled = {number: name for number, name in names.items() if name in cases}
            dataset = grouped(dataset, {"the table": patients_in(table, labelled)})
        return Texts(
            {name: texts[number] for number, name in names.items()},
            {name: spellings[name_key(own.names[0])] for name, own in marks.items()},
            split(dataset, job.fold, lambda case: read(case.label)),
            dataset.by_patient,
        )


@dataclass(frozen=True)
class TextStream:
    """A window of each text, drawn by those chances."""

    names: Sequence[str]
    encoded: Sequence[Array]
    labels: Array
    chances: Array | None
    vocabulary: Vocabulary
    length: int
    samples: int
    seed: int
    device: torch.device

    def batch(self, step: int, rank: int, world: int) -> Batch:
        rng = generator(self.seed, "texts", step)
        chosen, places = (
            rng.choice(len(self.names), self.samples, p=self.chances)[rank::world],
            rng.random(self.samples)[rank::world],
        )
        starts = (
            int(place * (max(self.encoded[n].shape[1] - self.length, 0) + 1))
            for n, place in zip(chosen, places, strict=True)
        )
        windows = [
            self.vocabulary.window(self.encoded[n], start, self.length) for n, start in zip(chosen, starts, strict=True)
        ]
        (tokens, words), values = (
            to_device(np.stack(windows, 1), self.device),
            to_device(self.labels[chosen][..., None], self.device),
        )
        return Batch(
            {"tokens": tokens, "attended": words >= 0},
            {"classes": Target(values, torch.ones_like(values[:, :1]))},
            cases=tuple(self.names[n] for n in chosen),
        )
