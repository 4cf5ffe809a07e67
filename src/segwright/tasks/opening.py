"""Opening a data set: its cases, whether they are read in chunks, and whether their labels number objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segwright.datasets.case import Case, Dataset
from segwright.datasets.chunks import Chunks, in_chunks, is_large
from segwright.datasets.layout import find_dataset
from segwright.datasets.loading import sound_headers
from segwright.datasets.merging import merged
from segwright.datasets.objects import may_number_objects, numbers_objects
from segwright.datasets.overlap import with_overlap
from segwright.errors import Faults, InputError
from segwright.interop.pytc.files import Files
from segwright.planning.choices import per_axis
from segwright.planning.settings import Settings, nested
from segwright.planning.survey import CaseReader
from segwright.volumes.box import Array


@dataclass(frozen=True)
class Opened:
    dataset: Dataset
    """The cases whose names and headers are in order."""
    dims: int
    reader: CaseReader
    chunks: Chunks


def open_data(
    data: Sequence[Path], settings: Settings, faults: Faults, files: Files | None = None, *, keep: bool = True
) -> Opened:
    """`files` are those that a configuration names, in place of the folder's own layout."""
    dataset = _as_set([files.dataset(path) if files else find_dataset(path, faults) for path in data], settings)
    sound, dims = sound_headers(dataset.cases.values(), faults)
    cases = {case.name: case for case in sorted(sound, key=lambda case: case.name)}
    given = nested(per_axis({k: v for k, v in settings.items() if k.startswith("chunks.")}, dims)).get("chunks", {})
    chunks = Chunks(**{"enabled": bool(given.get("grid")) or any(map(is_large, sound))} | given)
    description, threshold = dataset.description, settings.get("threshold")
    reader = CaseReader(
        threshold=threshold, trust_grid=settings.get("trust_grid", False), description=description, keeps=keep
    )
    if (task := settings.get("task")) is None and threshold is None and may_number_objects(description):
        reader.objects = numbers_objects(_labels(list(cases.values()), reader, chunks), description.ignore)
    else:
        reader.objects = task == "instances"
    description = description.of_objects() if reader.objects else description
    return Opened(replace(dataset, cases=cases, description=description), dims, reader, chunks)


def _as_set(parts: Sequence[Dataset], settings: Settings) -> Dataset:
    threshold, of_objects = settings.get("threshold"), settings.get("task") == "instances"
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
    if of_objects and (settings.get("overlap") or description.paint):
        raise InputError("Objects cannot overlap, or form regions. Give labels with one id for each object.")
    if (overlap := False if of_objects else settings.get("overlap")) is not None:
        description = with_overlap(description) if overlap else replace(description, overlap=False)
    description = description if threshold is None else description.with_one_class()
    if threshold is not None or of_objects or settings.get("partial_labels") is False:
        dataset = _all_drawn(dataset)
    return replace(dataset, description=description)


def _labels(cases: Sequence[Case], reader: CaseReader, chunks: Chunks) -> Iterator[Array]:
    """What is wrong with one is met again, and reported, when all are read."""
    for case in cases:
        with Faults().noting():
            for part in in_chunks([case], chunks, training=False) if chunks.enabled else [case]:
                yield reader.as_saved(part, keep=True)[1].array[0]


def _all_drawn(dataset: Dataset) -> Dataset:
    cases = {name: replace(case, drawn=None) for name, case in dataset.cases.items()}
    return replace(dataset, cases=cases, parts=tuple(map(_all_drawn, dataset.parts)))
