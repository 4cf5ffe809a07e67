"""A run's unlabelled images: those that may train, and their patches. None is of a held-out patient."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from segwright.data.case import Case
from segwright.data.splits.patients import group_by_patient, read_table_patients
from segwright.data.table import read_groups
from segwright.errors import InputError, format_list
from segwright.logs import log, silence_log
from segwright.planning.cache import Cache
from segwright.randomness import generator
from segwright.runs.loader import IncrementalCaseLoader
from segwright.runs.opening import Source
from segwright.runs.run_folder import is_held_out
from segwright.sampling.patches import Example


def list_unlabelled_cases(source: Source) -> list[Case]:
    """Return the unlabelled images as cases in a fixed random order, without any that a validation case is akin to."""
    dataset = source.dataset
    cases = {name: Case(name, images, images[0]) for name, images in sorted(dataset.unlabelled_images.items())}
    if cases and is_held_out(source.split):
        excluded = _find_relatives(source, cases)
        if excluded:
            message = "%s: may be of a held-out patient, and so does not train. A table of patients must list each."
            log.info(message, format_list(sorted(excluded)))
        cases = {name: case for name, case in cases.items() if name not in excluded}
    listed = list(cases.values())
    return [listed[index] for index in generator(0, "unlabelled").permutation(len(listed))]


def _find_relatives(source: Source, cases: dict[str, Case]) -> set[str]:
    """Return the cases that share a patient, a group or a file's content with a validation case."""
    dataset = source.dataset
    everything = replace(dataset, cases=dataset.cases | cases, groups={}, parts=())
    with silence_log(True):
        patients = group_by_patient(everything, source.job.data[0]).groups
    groups = {}
    if dataset.groups and not dataset.by_patient:
        with suppress(InputError):  # it may lack the unlabelled images
            groups = read_groups(dataset.root / "cases.csv", everything.cases)
        if not groups:
            return set(cases)
    validation_files = {case.images for case in source.split.validation}
    held_out = [name for name, case in dataset.cases.items() if case.images in validation_files]
    listed = read_table_patients(everything, source.job.data[0])
    related = cases.keys() - listed.keys() if listed.keys() >= set(held_out) else set()
    for table in (patients, groups):
        barred = {table[name] for name in held_out if name in table}
        related |= {name for name in cases if table.get(name) in barred}
    checksums = {source.checksums.hash_image(case) for case in source.split.validation}
    return related | {name for name, case in cases.items() if source.checksums.hash_image(case) in checksums}


class UnlabelledLoader(IncrementalCaseLoader):
    """Loads unlabelled cases between steps. Under a budget of steps, all are loaded at once."""

    name = "unlabelled"
    noun = "unlabelled images"

    def __init__(self, cases: Sequence[Case], cache: Cache, labelled: Sequence[Example], deadline: float) -> None:
        self.examples: list[Example] = []
        guides = [example for example in labelled if example.foreground] or list(labelled)
        numbers = {case: index for index, case in enumerate(cases)}
        super().__init__(self.examples, cases, partial(_load, cache, guides, numbers), deadline)
        while self._waiting and (deadline == np.inf or not self._loaded_not_added):
            self._load_next()
        self.examples.extend(self._loaded_not_added)
        self._loaded_not_added.clear()


def _load(cache: Cache, guides: Sequence[Example], numbers: dict[Case, int], case: Case) -> Example:
    """Return an unlabelled example whose patches are sampled where a labelled one has its foreground."""
    example = cache.example(case, has_label=False)
    guide = guides[numbers[case] % len(guides)]
    scale = np.divide(example.image.shape, guide.image.shape)
    return replace(example, foreground=[(voxels * scale).astype(int) for voxels in guide.foreground])
