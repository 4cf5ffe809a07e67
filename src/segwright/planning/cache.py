"""Preprocessed cases on disk, memory-mapped, so that the data may exceed the memory. Any of it can be deleted."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from segwright.data.case import Case
from segwright.data.description import name_key
from segwright.data.images import with_channels
from segwright.data.labels import LabelScheme
from segwright.data.masks import unique_values
from segwright.data.task_names import TABLE_TASKS
from segwright.errors import InputError
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.preprocessing import ChunkPreprocessor, preprocess
from segwright.planning.survey import CaseReader, each
from segwright.preprocessing.inverse import InverseTransform
from segwright.sampling.patches import Example
from segwright.storage.atomic import atomic_write
from segwright.volumes.box import Array, Shape
from segwright.volumes.volume import Volume

_SPOTS_A_CLASS = 1000
_HALF_PRECISION_LIMIT = 6e4


@dataclass(frozen=True)
class _Mapped:
    """Mapped anew for each read: thousands of cases would otherwise use up the file handles."""

    path: Path
    shape: Shape
    dtype: np.dtype[Any]
    offset: int

    def __getitem__(self, key: tuple[slice, ...]) -> Array:
        if 0 in self.shape:  # nothing can be mapped
            return np.zeros(self.shape, self.dtype)[key]
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape)[key]


class Cache:
    """One run's cases as examples. Those that the folder lacks are preprocessed first."""

    def __init__(self, folder: Path, reader: CaseReader, plan: Plan, data: DataProfile) -> None:
        self._folder = folder
        self._reader = reader
        self._plan = plan
        self._data = data
        self._chunks = ChunkPreprocessor(plan, data)

    def holds(self, case: Case) -> bool:
        return self._path(case).exists()

    def examples(self, cases: Sequence[Case]) -> list[Example]:
        return list(each(self.example, cases))

    def example(self, case: Case) -> Example:
        path = self._path(case)
        try:
            image, classes, spots, display, marks = _open(path)
        except (OSError, ValueError):  # absent, or cut short
            _write(path, _arrays(case, self._reader, self._chunks, self._plan, self._data))
            image, classes, spots, display, marks = _open(path)
        table = spots[(slice(None),)].copy()
        return Example(
            name=case.name,
            image=Volume.from_spacing(image, self._plan.target_spacing),
            label=Volume.from_spacing(classes, self._plan.target_spacing),
            foreground=[table[table[:, 0] == index, 1:] for index in np.unique(table[:, 0])],
            display=display[(slice(None),)].copy(),
            undrawn=self._data.labels.undrawn(case.drawn) if self._plan.partial_labels else None,
            annotations=marks[(slice(None),)].copy(),
        )

    def _path(self, case: Case) -> Path:
        return self._folder / f"{case.name}.arrays"


def _arrays(case: Case, reader: CaseReader, chunks: ChunkPreprocessor, plan: Plan, data: DataProfile) -> list[Array]:
    image, label = reader.read(case)
    name = case.images[0]
    image = with_channels(image, len(data.channels), name)
    if case.is_chunk:
        values, frame = chunks.preprocess(image, case.images)
    else:
        values, frame = preprocess(image, plan, data, name)
    if plan.task == "instances":
        labels = frame.resize.nearest(frame.orientation.apply(label).read(frame.crop)[0])
        classes = np.sign(labels).astype(np.uint8)  # what does not count wraps round to the ignored index
    else:
        _require_known_values(case, label, data.labels)
        labels = classes = frame.classes(label.holding(data.labels.to_classes(label.array)))
    if plan.soft_labels:
        alpha = torch.from_numpy(frame.orientation.apply(reader.as_saved(case)[1]).read(frame.crop).astype(np.float32))
        labels = frame.resize.values(alpha)[0].round().byte().numpy()
    marks = np.zeros((0, 1 + 2 * data.dims))
    if plan.task in TABLE_TASKS:
        rows, own = {name_key(s.name): row for row, s in enumerate(data.labels.structures)}, reader.marks(case)
        indices = [rows.get(name_key(name), 0) for name in own.names]
        marks = np.column_stack([indices, frame.to_network(own.ends).reshape(len(own), 2 * data.dims)])
    half = values.clamp_(-_HALF_PRECISION_LIMIT, _HALF_PRECISION_LIMIT).half().numpy()
    return [half, labels[None], _spots(classes), _display(half, frame, image.array.dtype), marks]


def _require_known_values(case: Case, label: Volume, labels: LabelScheme) -> None:
    """A run that `run.json` of format 1 describes was planned without the labels that it had no time to read."""
    unknown = set(unique_values(label.array)) - {*labels.values, labels.ignore}
    if unknown:
        raise InputError(
            f"{case.label}: holds the value {min(unknown)}, for which this run's network has no output. "
            "To learn it, train in another folder."
        )


def _display(values: Array, frame: InverseTransform, stored: np.dtype[Any]) -> Array:
    """A picture of bytes gets its own levels and colours back. Any other image is stretched over its range."""
    shift, scale = np.transpose(frame.scaling)[..., None]
    if stored == np.uint8 and values.ndim == 3:
        return (np.array([0, 255]) - shift) / scale
    sample = np.sort(values.reshape(len(values), -1)[:, :: values[0].size // 5000 * 2 + 1].astype(float))
    ends = sample[:, [sample.shape[1] // 1000, -1 - sample.shape[1] // 1000]]
    if len(values) == 3:  # one range for all three, or the colours would change
        ends = ends * scale + shift
        return (np.array([ends.min(), ends.max()]) - shift) / scale
    return ends


def _spots(classes: Array) -> Array:
    """Rows of (class, index on each axis) for some voxels of each class. The background counts only in scribbles."""
    flat = classes.ravel()
    drawn = flat != np.iinfo(flat.dtype).max
    marked = np.flatnonzero(drawn & (flat > 0) if drawn.mean() > 0.5 else drawn)
    owners, rng = flat[marked], np.random.default_rng(0)
    chosen = [rng.choice(marked[owners == index], _SPOTS_A_CLASS) for index in np.flatnonzero(np.bincount(owners))]
    spots = np.concatenate([marked[:0], *chosen])
    return np.stack([flat[spots], *np.unravel_index(spots, classes.shape)], axis=1).astype(np.int32)


def _write(path: Path, arrays: Sequence[Array]) -> None:
    with atomic_write(path) as aside, aside.open("wb") as file:
        for array in arrays:
            np.lib.format.write_array(file, np.ascontiguousarray(array), (1, 0), allow_pickle=False)


def _open(path: Path) -> list[_Mapped]:
    """The file is five NumPy arrays, one after another."""
    arrays = []
    with path.open("rb") as file:
        for _ in range(5):
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            arrays.append(_Mapped(path, shape, dtype, file.tell()))
            file.seek(int(np.prod(shape)) * dtype.itemsize, 1)
        if file.tell() != path.stat().st_size or any(array.dtype.hasobject for array in arrays):
            raise ValueError("not a whole cache file")
    return arrays
