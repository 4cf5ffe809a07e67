"""What is in a data set, and what is wrong with it. `train` makes the same checks as it reads."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segwright.data.chunks import in_chunks
from segwright.data.description import name_key
from segwright.data.masks import value_name
from segwright.data.overlap import OverlapFound
from segwright.data.patients import with_patients
from segwright.data.reading import choose_reading
from segwright.data.splits import split
from segwright.errors import Faults
from segwright.logs import record_log
from segwright.planning.choices import per_axis
from segwright.planning.fingerprint import Fingerprint, fingerprint
from segwright.planning.mistakes import warn_of_mistakes
from segwright.planning.plan import DataProfile
from segwright.planning.survey import survey
from segwright.runs.configuration import Given, for_training
from segwright.runs.opening import open_data
from segwright.storage.paths import PathLike, paths_of

FORMAT = 1
log = logging.getLogger(__name__)


def check(
    data: PathLike | Sequence[PathLike],
    *,
    task: str | None = None,
    config: PathLike | Sequence[PathLike] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Reads every case, and returns plain data: `faults`, `warnings`, `notes`, and a `summary` of the sound cases.

    Faults stop training, and warnings are likely mistakes. Neither is raised. The arguments are `train`'s.
    """
    given, faults, summary = for_training(config, settings, task), Faults(), None
    with record_log(instead=True) as notes, faults.noting():
        try:
            summary = _read_all(paths_of(data), given, faults)
        except OverlapFound:
            summary = _read_all(paths_of(data), replace(given, settings=given.settings | {"overlap": True}), faults)
    return {
        "format": FORMAT,
        "summary": summary,
        "faults": sorted(faults),
        "warnings": notes.warnings,
        "notes": notes.others,
    }


def _read_all(data: Sequence[Path], given: Given, faults: Faults) -> dict[str, Any] | None:
    opened = open_data(data, given.settings, faults, given.files, keep=False)
    dataset = with_patients(opened.dataset, data[0])
    reader = opened.reader
    cases = list(dataset.cases.values())
    spacing = per_axis(given.settings, opened.dims).get("spacing")
    reader.read_as(choose_reading(cases, dataset.description, faults, has_spacing=bool(spacing)))
    if not faults:
        with faults.noting():
            split(dataset, 0 if len(cases) > 1 else "all", lambda case: reader.read(case)[1], opened.chunks)
    if opened.chunks.enabled:
        cases = list(in_chunks(cases, opened.chunks, training=False))
        log.info("Large cases are read in chunks, and %d of those are checked, each as a case.", len(cases))
    facts = survey(cases, reader, opened.dims, faults).facts
    if not facts:
        return None
    measured = fingerprint(dataset, facts, spacing, reader.reading)
    warn_of_mistakes(dataset, measured)
    return _summary(measured) | {"groups": len(set(dataset.groups.values())) or None}


def _objects(measured: Fingerprint) -> dict[str, Any]:
    if not (each := [case.objects.sizes for case in measured.cases if case.objects]):
        return {}
    voxels = np.concatenate(each)
    return {"objects": {"count": len(voxels), "voxels": np.percentile(voxels, [0, 50, 100], method="lower").tolist()}}


def _marks(measured: Fingerprint) -> dict[str, Any]:
    if measured.task not in ("count", "detect"):
        return {}
    each = [case.marks.names for case in measured.cases if case.marks is not None]
    keys = Counter(name_key(name) if measured.task == "detect" else "objects" for names in each for name in names)
    return {
        "marks": {
            "a_case": np.percentile(list(map(len, each)), [0, 50, 100], method="lower").tolist(),
            "classes": {
                structure.name: keys[name_key(structure.name)] for structure in measured.data.labels.structures
            },
        }
    }


def _channel_names(data: DataProfile) -> Sequence[str]:
    """Those of dataset.json, or else what the files state or are called."""
    for names in (data.channels, data.reading.channel_names, data.reading.file_names):
        if len(names) == len(data.channels) and not all(map(str.isdecimal, names)):
            return names
    return data.channels


def _summary(measured: Fingerprint) -> dict[str, Any]:
    data, cases = measured.data, measured.cases
    shares = dict(zip(data.labels.values, measured.shares.tolist(), strict=True))

    def spread(rows: Any) -> dict[str, list[float]]:
        return dict(
            zip(("least", "median", "most"), np.percentile(rows, [0, 50, 100], 0, method="lower").tolist(), strict=True)
        )

    return {
        "task": measured.task,
        **_marks(measured),
        **_objects(measured),
        "cases": len(cases),
        "dims": data.dims,
        "unit": data.unit,
        "shape": spread([case.shape for case in cases]),
        "spacing": spread(measured.spacings),
        "channels": [
            {"name": name, "range": np.median([case.ranges[index] for case in cases], axis=0).tolist()}
            for index, name in enumerate(_channel_names(data))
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
