"""What is in a data set, and what is wrong with it. `train` makes the same checks as it reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segwright.datasets.case import Dataset
from segwright.datasets.layout import find_dataset
from segwright.datasets.loading import sound_headers
from segwright.datasets.masks import value_name
from segwright.datasets.merging import merged
from segwright.datasets.overlap import OverlapFound, with_overlap
from segwright.datasets.splits import split
from segwright.errors import Faults, InputError
from segwright.planning.choices import per_axis
from segwright.planning.fingerprint import Fingerprint, fingerprint
from segwright.planning.mistakes import warn_of_mistakes
from segwright.planning.settings import Settings, gather
from segwright.planning.survey import CaseReader, survey
from segwright.reports.notes import recording_notes
from segwright.tasks.job import PathLike, paths_of

FORMAT = 1


def check(
    data: PathLike | Sequence[PathLike], *, config: PathLike | None = None, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Reads every case, and returns plain data: `faults`, `warnings`, `notes`, and a `summary` of the sound cases.

    Faults stop training, and warnings are likely mistakes. Neither is raised. `settings` and `config` are `train`'s.
    """
    given, faults, summary = gather(None if config is None else Path(config), settings), Faults(), None
    with recording_notes(instead=True) as notes, faults.noting():
        try:
            summary = _read_all(paths_of(data), given, faults)
        except OverlapFound:
            summary = _read_all(paths_of(data), given | {"overlap": True}, faults)
    return {
        "format": FORMAT,
        "summary": summary,
        "faults": sorted(faults),
        "warnings": notes.warnings,
        "notes": notes.others,
    }


def open_data(
    data: Sequence[Path], settings: Settings, faults: Faults, *, keep: bool = True
) -> tuple[Dataset, int, CaseReader]:
    """The cases whose names and headers are in order, their number of axes, and their reader."""
    parts, threshold = [find_dataset(path, faults) for path in data], settings.get("threshold")
    if len(parts) > 1 and (
        given := [key for key in ("threshold", "ignore", "overlap") if settings.get(key) not in (None, False)]
    ):
        raise InputError(
            f"{given[0]} cannot be set for several data sets. Their masks cannot overlap, "
            "and each names its ignore label in its dataset.json."
        )
    dataset = merged(parts) if len(parts) > 1 else parts[0]
    description = dataset.description
    if (ignore := settings.get("ignore")) is not None:
        classes = {name: values for name, values in description.classes.items() if values != (ignore,)}
        description = replace(description, ignore=ignore, classes=classes)
    if (overlap := settings.get("overlap")) is not None:
        description = with_overlap(description) if overlap else replace(description, overlap=False)
    description = description if threshold is None else description.with_one_class()
    if threshold is not None or settings.get("partial_labels") is False:
        dataset = _all_drawn(dataset)
    sound, dims = sound_headers(dataset.cases.values(), faults)
    cases = {case.name: case for case in sorted(sound, key=lambda case: case.name)}
    reader = CaseReader(
        threshold=threshold, trust_grid=settings.get("trust_grid", False), description=description, keeps=keep
    )
    return replace(dataset, cases=cases, description=description), dims, reader


def _all_drawn(dataset: Dataset) -> Dataset:
    cases = {name: replace(case, drawn=None) for name, case in dataset.cases.items()}
    return replace(dataset, cases=cases, parts=tuple(map(_all_drawn, dataset.parts)))


def _read_all(data: Sequence[Path], settings: Settings, faults: Faults) -> dict[str, Any] | None:
    dataset, dims, reader = open_data(data, settings, faults, keep=False)
    if not faults:
        with faults.noting():
            split(dataset, 0 if len(dataset.cases) > 1 else "all", lambda case: reader.read(case)[1])
    if not (facts := survey(list(dataset.cases.values()), reader, dims, faults)):
        return None
    measured = fingerprint(dataset, facts, per_axis(settings, dims).get("spacing"))
    warn_of_mistakes(dataset, measured)
    return _summary(measured)


def _summary(measured: Fingerprint) -> dict[str, Any]:
    data, cases = measured.data, measured.cases
    shares = dict(zip(data.labels.values, measured.shares.tolist(), strict=True))

    def spread(rows: Any) -> dict[str, list[float]]:
        return dict(
            zip(("least", "median", "most"), np.percentile(rows, [0, 50, 100], 0, method="lower").tolist(), strict=True)
        )

    return {
        "cases": len(cases),
        "dims": data.dims,
        "unit": data.unit,
        "shape": spread([case.shape for case in cases]),
        "spacing": spread(measured.spacings),
        "channels": [
            {"name": name, "range": np.median([case.ranges[index] for case in cases], axis=0).tolist()}
            for index, name in enumerate(data.channels)
        ],
        "classes": {
            structure.name: {
                "values": [value_name(value) for value in structure.values]
                if structure.bit is None
                else [f"channel {structure.bit}"],
                "cases": sum(any(value in case.values for value in structure.values) for case in cases),
                "share": sum(shares.get(value, 0) for value in structure.values),
            }
            for structure in data.labels.structures
        },
    }
