"""What is in a data set, and what is wrong with it. `train` makes the same checks as it reads."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segwright.datasets.case import Dataset
from segwright.datasets.layout import find_dataset
from segwright.datasets.loading import sound_headers
from segwright.datasets.masks import value_name
from segwright.datasets.splits import split
from segwright.errors import Faults
from segwright.planning.choices import per_axis
from segwright.planning.fingerprint import Fingerprint, fingerprint
from segwright.planning.mistakes import warn_of_mistakes
from segwright.planning.settings import Settings, gather
from segwright.planning.survey import CaseReader, survey
from segwright.reports.notes import recording_notes
from segwright.tasks.job import PathLike

FORMAT = 1


def check(
    data: PathLike, *, config: PathLike | None = None, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Reads every case, and returns plain data: `faults`, `warnings`, `notes`, and a `summary` of the sound cases.

    Faults stop training, and warnings are likely mistakes. Neither is raised. `settings` and `config` are `train`'s.
    """
    given, faults, summary = gather(None if config is None else Path(config), settings), Faults(), None
    with recording_notes(instead=True) as notes, faults.noting():
        dataset, dims, reader = open_data(Path(data), given, faults, keep=False)
        if not faults:
            with faults.noting():
                split(dataset, 0 if len(dataset.cases) > 1 else "all", lambda case: reader.read(case)[1])
        if facts := survey(list(dataset.cases.values()), reader, dims, faults):
            measured = fingerprint(dataset, facts, per_axis(given, dims).get("spacing"))
            warn_of_mistakes(dataset, measured)
            summary = _summary(measured)
    return {
        "format": FORMAT,
        "summary": summary,
        "faults": sorted(faults),
        "warnings": notes.warnings,
        "notes": notes.others,
    }


def open_data(data: Path, settings: Settings, faults: Faults, *, keep: bool = True) -> tuple[Dataset, int, CaseReader]:
    """The cases whose names and headers are in order, their number of axes, and their reader."""
    dataset, threshold = find_dataset(data, faults), settings.get("threshold")
    description = dataset.description if threshold is None else dataset.description.with_one_class()
    sound, dims = sound_headers(dataset.cases.values(), faults)
    dataset = replace(
        dataset, cases={case.name: case for case in sorted(sound, key=lambda c: c.name)}, description=description
    )
    reader = CaseReader(
        threshold=threshold, trust_grid=settings.get("trust_grid", False), description=description, keeps=keep
    )
    return dataset, dims, reader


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
                "values": [value_name(value) for value in structure.values],
                "cases": sum(any(value in case.values for value in structure.values) for case in cases),
                "share": sum(shares.get(value, 0) for value in structure.values),
            }
            for structure in data.labels.structures
        },
    }
