"""Combine the measurements of all cases into the data set's fingerprint, from which a run is planned."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from segwright.data.case import Case, Dataset
from segwright.data.description import Description
from segwright.data.images.rules import ReadingRules
from segwright.data.labels.scheme import LabelScheme, list_structures
from segwright.data.reader import CaseReader
from segwright.data.task_labels import class_fractions
from segwright.errors import Faults, InputError, format_list
from segwright.logs import log
from segwright.planning.distribution.checks import TrainingDistribution
from segwright.planning.distribution.sizes import TypicalSize
from segwright.planning.distribution.typical_case import TypicalCase
from segwright.planning.facts import CaseFacts
from segwright.planning.plan import DataProfile
from segwright.planning.survey import Survey
from segwright.volumes.box import Array


@dataclass(frozen=True)
class Fingerprint:
    """The properties of a data set from which a run is planned."""

    task: str
    data: DataProfile
    cases: Sequence[CaseFacts]
    unread: Sequence[Case] = ()
    """The cases that a short budget left no time to measure. Their classes all occur in measured cases."""
    has_scribbles: bool = False
    """Whether the labels are sparse. The cases' measurements are then those of a guess at the whole regions."""
    unlabelled: int = 0
    """The number of images without a label."""

    @property
    def all_cases(self) -> list[Case]:
        return [*(facts.case for facts in self.cases), *self.unread]

    def case_spacing(self, case: CaseFacts) -> Array:
        """Return the case's voxel size, or the assumed voxel size if its file specifies none."""
        return np.array(case.spacing if case.unit == self.data.unit == "mm" else self.data.assumed_spacing)

    @property
    def spacings(self) -> Array:
        """The voxel sizes, shaped (cases, axes)."""
        return np.array([self.case_spacing(case) for case in self.cases])

    @property
    def shares(self) -> Array:
        return class_fractions(self.data.labels, self.cases)

    @property
    def thickness(self) -> Array:
        """The median of each class's `chords`, shaped (classes that occur, axes)."""
        return np.array([np.median(row, axis=0) for row in map(self.chords, self.data.labels.values) if row])

    def chords(self, value: int) -> list[Array]:
        """Return the value's mean run length along each axis, in the data's unit, for each case containing it."""
        return [case.values[value].chords * self.case_spacing(case) for case in self.cases if value in case.values]


def compute_fingerprint(
    dataset: Dataset, reader: CaseReader, survey: Survey, spacing: Sequence[float] | None
) -> Fingerprint:
    """Return the fingerprint of the surveyed cases. `spacing` is the user's voxel size for files that have none."""
    cases = survey.facts
    known_spacings = [facts.spacing for facts in cases if facts.unit == "mm"]
    if spacing and len(known_spacings) == len(cases) and not survey.unread:
        raise InputError(
            "spacing is for files that state no voxel size, and these all do. "
            "To choose the voxel size that the network works at, set target_spacing."
        )
    if known_spacings and not spacing:
        spacing = np.median(known_spacings, axis=0).tolist()
        if len(known_spacings) < len(cases):
            without_spacing = format_list(facts.case.name for facts in cases if facts.unit != "mm")
            log.warning("No voxel size is stated for %s. The median of the others is assumed.", without_spacing)
    data = DataProfile(
        channels=_name_channels(survey, dataset.description, reader.reading),
        labels=reader.labels.make_scheme(dataset, cases),
        unit="mm" if spacing else "voxel",
        assumed_spacing=tuple(spacing or reader.reading.aspect or [1.0] * len(cases[0].shape)),
        reading=reader.reading,
        colours=dataset.description.colours,
    )
    values = {**survey.unread, **{facts.case: facts.values for facts in cases}}
    _check_annotated_classes(dataset, data.labels, values)
    has_scribbles = dataset.description.scribbles is not None
    unlabelled = len(dataset.unlabelled_images)
    fingerprint = Fingerprint(reader.task, data, cases, list(survey.unread), has_scribbles, unlabelled)
    typical = TypicalCase.fit(data.labels, values, [facts.texture for facts in cases])
    appearances = [facts.content.appearance for facts in cases]
    distribution = TrainingDistribution.fit(fingerprint.spacings, appearances, len(data.channels))
    has_sizes = reader.labels.is_dense and not has_scribbles
    size = TypicalSize.fit([_list_chords(fingerprint, facts) for facts in cases]) if has_sizes else None
    return replace(fingerprint, data=data.model_copy(update={"seen": distribution, "typical": typical, "size": size}))


def _list_chords(fingerprint: Fingerprint, case: CaseFacts) -> dict[int, Array]:
    values = case.values.keys() - {0, fingerprint.data.labels.ignore}
    return {value: case.values[value].chords * fingerprint.case_spacing(case) for value in sorted(values)}


def _name_channels(survey: Survey, description: Description, reading: ReadingRules) -> tuple[str, ...]:
    count = survey.channels
    names = description.channel_names
    if reading.selected:
        namings = [each for each in (names, reading.file_names) if len(each) == reading.selected_from]
        names = tuple(namings[0][index] for index in reading.selected) if namings else names
    if len(names) == count:
        return names
    if len(names) > count and not any(facts.is_grey for facts in survey.facts):
        log.warning("%s names %d channels, but the images have %d.", description.path, len(names), count)
    header_names = reading.channel_names if len(reading.channel_names) == count > 1 else [""] * count
    return tuple(name or str(index) for index, name in enumerate(header_names))


def _check_annotated_classes(dataset: Dataset, labels: LabelScheme, values: Mapping[Case, Collection[int]]) -> None:
    path = dataset.root / "annotated.json"
    faults = Faults()
    known = list_structures(labels.values, dataset.description)
    for name in dict.fromkeys(name for case in values for name in case.drawn or ()):
        if name.lower() != "background" and not any(structure.is_among([name]) for structure in known):
            faults.append(f"{path}: '{name}' is not a class. Give some of {format_list((s.name for s in known), 12)}.")
    if not faults:
        for case, found in values.items():
            annotated = {0, *(value for s in labels.structures if s.is_among(case.drawn) for value in s.values)}
            extra = [s.name for s in labels.structures if set(s.values) & (set(found) - annotated)]
            if extra:
                faults.append(f"{case.label}: holds {extra[0]}, which {path} does not list for it. Add it there.")
    class_lists = {case.drawn for case in (*values, *dataset.cases.values())}
    unannotated = [structure.name for structure in known if not any(map(structure.is_among, class_lists))]
    if unannotated:
        faults.append(f"{path}: no case has {format_list(unannotated)} drawn. Draw it, or remove it from dataset.json.")
    faults.refuse()
