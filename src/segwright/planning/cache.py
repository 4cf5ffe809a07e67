"""Keep preprocessed cases on disk, memory-mapped, so that the data may exceed the memory. Any file can be deleted."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from segwright.data.case import Case
from segwright.data.images.loading import match_channel_count
from segwright.data.labels.values import unique_values
from segwright.data.reader import CaseReader
from segwright.errors import InputError
from segwright.planning.plan import DataProfile, Plan
from segwright.planning.survey import map_in_threads
from segwright.planning.training_images import voxel_checksum
from segwright.preprocessing.image_files import ImageFiles
from segwright.preprocessing.inverse import InverseTransform
from segwright.preprocessing.pipeline import preprocess
from segwright.preprocessing.robust import ImageMeasurements, measure_image
from segwright.preprocessing.statistics import estimate_normalisation
from segwright.sampling.patches import Example
from segwright.storage.atomic import atomic_write
from segwright.volumes.base import LazyVoxels
from segwright.volumes.box import Array, Box, Shape
from segwright.volumes.volume import Volume

_HALF_PRECISION_LIMIT = 6e4


class Cache:
    """One run's cases as training examples, in a folder with a file for each."""

    def __init__(self, folder: Path, reader: CaseReader, plan: Plan, data: DataProfile) -> None:
        self._folder = folder
        self._reader = reader
        self._plan = plan
        self._data = data
        self._measure_once = cache(self._measure_volume)  # the files do not change during a command

    def holds(self, case: Case) -> bool:
        return self._path(case).exists()

    def examples(self, cases: Sequence[Case]) -> list[Example]:
        """Return the cases as examples, preprocessing any that are not cached."""
        return list(map_in_threads(self.example, cases))

    def forget(self, case: Case) -> None:
        """Drop a case whose label has changed."""
        self._path(case).unlink(missing_ok=True)

    def example(self, case: Case, *, has_label: bool = True) -> Example:
        """Return the case as an example, preprocessing it if it is not cached. Without a label, all is background."""
        path = self._path(case)
        try:
            arrays = _open_arrays(path)
        except (OSError, ValueError):  # missing or truncated
            preprocessed = self._preprocess(case, has_label)
            with atomic_write(path) as temporary, temporary.open("wb") as file:
                for array in preprocessed:
                    np.lib.format.write_array(file, np.ascontiguousarray(array), (1, 0), allow_pickle=False)
            arrays = _open_arrays(path)
        image, label, table, display, annotations = arrays
        return Example(
            name=case.name,
            image=Volume.from_spacing(image, self._plan.target_spacing),
            label=Volume.from_spacing(label, self._plan.target_spacing),
            foreground=[table[table[:, 0] == index, 1:] for index in np.unique(table[:, 0])],
            display=display,
            undrawn=self._data.labels.undrawn(case.drawn) if self._plan.partial_labels else None,
            annotations=annotations,
        )

    def _preprocess(self, case: Case, has_label: bool) -> list[Array]:
        """Read a case, bring it to the network's grid, and return the five arrays of its cache file."""
        reader = self._reader
        scheme = self._data.labels
        image, label = reader.read(case) if has_label else (reader.read_unlabelled(case), None)
        provenance = self._data.provenance
        if not has_label and provenance and voxel_checksum(image, self._data.dims) in provenance.held_out_checksums:
            raise InputError(f"{case.images[0]}: is a copy of a validation image.")
        image = match_channel_count(image, len(self._data.channels), case.images[0])
        grids = self._plan.grids(image, self._data, case.images[0])
        plan, measured = self._measure_once(case.images) if case.is_chunk else (self._plan, None)
        if measured:  # the volume's crop does not apply to a chunk
            whole = Box.of(grids.orientation.shape)
            measured = measured.model_copy(update={"content": (whole.start, whole.stop)})
        values, transform = preprocess(image, grids, plan, case.images[0], measured)
        half = values.clamp_(-_HALF_PRECISION_LIMIT, _HALF_PRECISION_LIMIT).half().numpy()
        display = _display_range(half, transform, image.array.dtype)
        no_annotations = np.zeros((0, 1 + 2 * self._data.dims))
        if not has_label:
            blank = np.zeros(half.shape[1:], scheme.index_type)
            return [half, blank[None], _sample_foreground(blank), display, no_annotations]

        mask = reader.labels.to_mask(label, image, reader.description)
        known = {*scheme.values, scheme.ignore}
        unknown = set() if reader.labels.numbers_objects else set(unique_values(mask.array)) - known
        if unknown:  # a run with a `run.json` of format 1 was planned without the labels that it had no time to read
            raise InputError(
                f"{case.label}: holds the value {min(unknown)}, for which this run's network has no output. "
                "To learn it, train in another folder."
            )
        target, classes = reader.labels.encode_mask(mask, scheme, transform.resample_mask)
        if reader.description.soft:
            _, matte = reader.read_files(case)
            assert matte
            target = transform.resample_mask(matte, "linear").round().astype(np.uint8)
        annotations = reader.labels.encode_annotations(label, scheme, transform.to_network)
        annotations = no_annotations if annotations is None else annotations
        return [half, target[None], _sample_foreground(classes), display, annotations]

    def _measure_volume(self, paths: tuple[Path, ...]) -> tuple[Plan, ImageMeasurements | None]:
        """Return the plan and the measurements by which a chunk is normalised as its whole volume would be."""
        plan = self._plan
        files = ImageFiles(paths, len(self._data.channels), self._data.reading)
        if plan.preprocessing == "robust":
            return plan, measure_image(files.slab_reader(), files.shape, plan.normalisation, crop=plan.crop)
        return plan.model_copy(update={"normalisation": estimate_normalisation(files, plan.normalisation)}), None

    def _path(self, case: Case) -> Path:
        return self._folder / f"{case.name}.arrays"


def _display_range(values: Array, transform: InverseTransform, stored: np.dtype[Any]) -> Array:
    """Return each channel's display range: the original 0 to 255 for a 2D uint8 image, or else a robust range."""
    shift, scale = np.transpose(transform.scaling)[..., None]
    if stored == np.uint8 and values.ndim == 3:
        return (np.array([0, 255]) - shift) / scale
    sample = np.sort(values.reshape(len(values), -1)[:, :: values[0].size // 5000 * 2 + 1].astype(float))
    ends = sample[:, [sample.shape[1] // 1000, -1 - sample.shape[1] // 1000]]
    if len(values) == 3:  # one range for all three, or the colours would change
        ends = ends * scale + shift
        return (np.array([ends.min(), ends.max()]) - shift) / scale
    return ends


def _sample_foreground(classes: Array) -> Array:
    """Return rows of (class, index on each axis) for some voxels of each class. Background counts only in scribbles."""
    flat = classes.ravel()
    is_annotated = flat != np.iinfo(flat.dtype).max
    candidates = np.flatnonzero(is_annotated & (flat > 0) if is_annotated.mean() > 0.5 else is_annotated)
    labels = flat[candidates]
    rng = np.random.default_rng(0)
    chosen = [rng.choice(candidates[labels == index], size=1000) for index in np.flatnonzero(np.bincount(labels))]
    voxels = np.concatenate([candidates[:0], *chosen])
    return np.stack([flat[voxels], *np.unravel_index(voxels, classes.shape)], axis=1).astype(np.int32)


def _open_arrays(path: Path) -> list[Any]:
    """Return the five consecutive NumPy arrays in a cache file: the memory-mapped image and label, and three tables."""
    arrays: list[Any] = []
    with path.open("rb") as file:
        for _ in range(2):
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            arrays.append(LazyVoxels(shape, dtype, partial(_read_mapped, path, shape, dtype, file.tell())))
            file.seek(int(np.prod(shape)) * dtype.itemsize, 1)
        arrays += [np.lib.format.read_array(file) for _ in range(3)]
        if file.read(1) or any(array.dtype.hasobject for array in arrays):
            raise ValueError("not a whole cache file")
    return arrays


def _read_mapped(path: Path, shape: Shape, dtype: np.dtype[Any], offset: int, key: tuple[slice, ...]) -> Array:
    """Read part of an array. It is mapped for each read: thousands of open maps would use up the file handles."""
    return np.memmap(str(path), dtype, "r", offset, shape)[key]  # a `Path` would be resolved each time
