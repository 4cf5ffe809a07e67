"""Report what is in a data set, and what is wrong with it. `train` runs the same checks as it reads the data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from segwright.api.in_memory import store_training_data
from segwright.arguments import check_arguments
from segwright.data.images.rules import choose_reading_rules
from segwright.data.labels.files import OverlapFound
from segwright.data.labels.values import value_name
from segwright.data.splits.chunks import cut_into_chunks
from segwright.data.splits.folds import split_dataset
from segwright.data.splits.patients import group_by_patient
from segwright.errors import Faults
from segwright.logs import log, record_log
from segwright.planning.fingerprint import Fingerprint, compute_fingerprint
from segwright.planning.mistakes import warn_of_mistakes
from segwright.planning.settings import expand_axes
from segwright.planning.survey import survey_cases
from segwright.runs.configuration import Configuration, read_training_config
from segwright.runs.opening import open_data
from segwright.storage.paths import PathLike, parse_paths

FORMAT = 1


@check_arguments
def check(
    data: Any,
    *,
    labels: Any = None,
    task: str | None = None,
    config: PathLike | Sequence[PathLike] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Check every case, and return a dict of `faults`, `warnings`, `notes`, and a `summary` of the valid cases.

    Faults are errors that would stop training, and warnings are likely mistakes. Neither is raised.

    Args:
        data: A data folder or a CSV of cases. Several are merged. Or images in memory, as for `train`.
        labels: The labels of images in memory.
        task: The task's name, as for `train`. By default it is inferred from the labels.
        config: One or more YAML files of settings.
        settings: Settings by dotted key, which override `config`.
    """
    parsed = read_training_config(config, settings, task)
    faults = Faults()
    summary = None
    with store_training_data(data, labels) as stored, record_log(instead=True) as notes, faults.collect():
        try:
            summary = _read_all(parse_paths(stored), parsed, faults)
        except OverlapFound:
            parsed.settings["overlap"] = True
            summary = _read_all(parse_paths(stored), parsed, faults)
    messages = {"faults": sorted(faults), "warnings": notes.warnings, "notes": notes.others}
    return {"format": FORMAT, "summary": summary, **messages}


def _read_all(data: Sequence[Path], parsed: Configuration, faults: Faults) -> dict[str, Any] | None:
    opened = open_data(data, parsed.settings, faults, parsed.files, keep=False)
    dataset = group_by_patient(opened.dataset, data[0])
    reader = opened.reader
    cases = list(dataset.cases.values())
    spacing = expand_axes(parsed.settings, opened.dims).get("spacing")
    reader.set_reading(choose_reading_rules(cases, dataset.description, faults, parsed.settings))
    if not faults:
        with faults.collect():
            split_dataset(dataset, 0 if len(cases) > 1 else "all", reader.read_mask, opened.chunks)
    if opened.chunks.enabled:
        cases = list(cut_into_chunks(cases, opened.chunks, training=False))
        log.info("Large cases are read in chunks, and %d of those are checked, each as a case.", len(cases))
    surveyed = survey_cases(cases, reader, opened.dims, faults)
    if not surveyed.facts:
        return None
    fingerprint = compute_fingerprint(dataset, reader, surveyed, spacing)
    warn_of_mistakes(dataset, fingerprint)
    faults += [f"{error} Training leaves its case out." for error in dataset.left_out]
    return {
        "task": reader.task,
        **reader.labels.summarise(fingerprint.data.labels, fingerprint.cases),
        **_summarise(fingerprint),
        "unlabelled": len(dataset.unlabelled_images),
        "groups": len(set(dataset.groups.values())) or None,
    }


def _summarise(fingerprint: Fingerprint) -> dict[str, Any]:
    data = fingerprint.data
    cases = fingerprint.cases
    shares = dict(zip(data.labels.values, fingerprint.shares.tolist(), strict=True))
    classes = {}
    for structure in data.labels.structures:
        values = structure.values
        classes[structure.name] = {
            "values": list(map(value_name, values)) if structure.bit is None else [f"channel {structure.bit}"],
            "cases": sum(not set(values).isdisjoint(facts.values) for facts in cases),
            "share": sum(shares.get(value, 0) for value in values),
        }
    namings = (data.channels, data.reading.channel_names, data.reading.file_names)  # dataset.json's come first
    usable = [names for names in namings if len(names) == len(data.channels) and not all(map(str.isdecimal, names))]
    return {
        "cases": len(cases),
        "dims": data.dims,
        "unit": data.unit,
        "shape": _summarise_range([facts.shape for facts in cases]),
        "spacing": _summarise_range(fingerprint.spacings),
        "channels": [
            {"name": name, "range": np.median([facts.ranges[index] for facts in cases], axis=0).tolist()}
            for index, name in enumerate(usable[0] if usable else data.channels)
        ],
        "classes": classes,
    }


def _summarise_range(rows: Any) -> dict[str, list[float]]:
    minimum, median, maximum = np.percentile(rows, [0, 50, 100], 0, method="lower").tolist()
    return {"least": minimum, "median": median, "most": maximum}
