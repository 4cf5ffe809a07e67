"""Scores for predicted masks against true ones, from files."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segwright.datasets.description import Description, read_description
from segwright.datasets.grids import on_grid
from segwright.datasets.labels import BACKGROUND, Structure, structures_of
from segwright.datasets.layout import image_and_label_folders
from segwright.datasets.masks import distinct, read_mask
from segwright.datasets.naming import by_stem, files_in, split_channel
from segwright.datasets.smoothing import require_classes
from segwright.errors import InputError, by, some
from segwright.metrics.scores import Scores, absent, score_case, summarise
from segwright.volumes.formats import read, stem
from segwright.volumes.volume import Volume

_THRESHOLD = "--threshold VALUE"
log = logging.getLogger(__name__)


def evaluate(
    predictions: str | os.PathLike[str],
    truth: str | os.PathLike[str],
    *,
    tolerance: float | None = None,
    spacing: float | Sequence[float] | None = None,
    threshold: float | None = None,
    background: bool = False,
    trust_grid: bool = False,
) -> Scores:
    """Dice, IoU, surface Dice and HD95 for each case and class, and their means, as plain data.

    Each argument is a mask or a folder of masks, paired by name; `truth` may also be a data folder. `tolerance` is
    surface Dice's, in mm (by default, a voxel's longest side). `spacing` is the voxel size in mm, (z, y, x), for files
    that state none. With `threshold`, all values above it are one class. `background` scores the value 0 too.
    `trust_grid` pairs voxels by index, whatever the headers say.
    """
    sizes = [spacing] if isinstance(spacing, int | float) else list(spacing or ())
    if not all(0 < size < math.inf for size in sizes):
        raise InputError(f"The spacing is {by(sizes)}. Give sizes above 0, in mm.")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"The tolerance is {tolerance}. Give a distance of at least 0, in mm.")
    truth, description = _labels_and_description(Path(truth))
    reader = _PairReader(description, sizes, threshold, trust_grid)
    cases: dict[str, Scores] = {}
    found: tuple[set[int], set[int]] = (set(), set())
    for name, paths in _paired(Path(predictions), truth).items():
        masks = reader.read(*paths)
        values = [set(distinct(mask.array)) for mask in masks]
        structures = _structures(values[0] | values[1], description, background)
        cases[name] = score_case(*masks, structures, ignore=description.ignore, tolerance=tolerance)
        found = (found[0] | values[0], found[1] | values[1])

    ours, theirs = (sorted(values - {0, description.ignore}) for values in found)
    if ours and theirs and not set(ours) & set(theirs):
        log.warning(
            "The predictions hold %s and the truth %s, so nothing matches. If both are one class, give --threshold 0.",
            *(some(ours), some(theirs)),
        )
    names = [structure.name for structure in _structures(found[0] | found[1], description, background)]
    for case in cases.values():
        case["classes"] = {name: case["classes"].get(name) or absent() for name in names}
    return summarise(cases)


def _structures(found: set[int], description: Description, background: bool) -> tuple[Structure, ...]:
    return (BACKGROUND,) * background + structures_of(found, description)


def _labels_and_description(truth: Path) -> tuple[Path, Description]:
    """The names of the classes come from a `dataset.json` in the labels' folder or beside it."""
    if not truth.exists():
        raise InputError(f"{truth}: does not exist. Give the true masks: a file, a folder or a data folder.")
    if truth.is_dir() and (folders := image_and_label_folders(truth)):
        truth = folders[1]
    folder = Path(os.path.abspath(truth if truth.is_dir() else truth.parent))  # noqa: PTH100 (links stay unresolved)
    return truth, read_description(folder if (folder / "dataset.json").exists() else folder.parent)


def _paired(predictions: Path, truth: Path) -> dict[str, tuple[Path, Path]]:
    if not predictions.exists():
        raise InputError(f"{predictions}: does not exist. Give a predicted mask, or a folder of them.")
    if predictions.is_file() and truth.is_file():
        return {stem(truth): (predictions, truth)}
    ours, theirs = (by_stem(files_in(path) if path.is_dir() else [path]) for path in (predictions, truth))
    pairs, alone = {}, []
    for name, path in ours.items():
        base, channel = split_channel(name)  # either side may carry the suffix of a first channel
        others = [other for other in (f"{name}_0000", base if channel == 0 else "") if other not in ours]
        if match := next((other for other in (name, *others) if other in theirs), None):
            pairs[match] = (path, theirs[match])
        else:
            alone.append(path.name)
    if not pairs or (alone and truth.is_dir()):
        raise InputError(f"{truth}: holds no true mask for {some(alone)}. A prediction and its truth share a name.")
    if predictions.is_dir() and (left := [name for name in theirs if name not in pairs]):
        log.warning("%d true mask(s) have no prediction, and are not scored: %s.", len(left), some(left))
    return pairs


@dataclass(frozen=True)
class _PairReader:
    description: Description
    spacing: Sequence[float]
    threshold: float | None
    trust_grid: bool

    def read(self, predicted_path: Path, truth_path: Path) -> tuple[Volume, Volume]:
        """Both masks on one grid."""
        threshold = self.threshold
        if threshold is not None and len(distinct(read(predicted_path).array)) <= 2:
            threshold = 0  # already one class, though perhaps as 1 where the truth has 255
        predicted, truth = self._mask(predicted_path, threshold), self._mask(truth_path, self.threshold)
        remedy = None if self.trust_grid else "--trust-grid"
        if truth.unit != "mm" and predicted.unit == "mm":
            truth = on_grid(truth, predicted, (truth_path, predicted_path), trust_grid=remedy)
        if self.spacing:
            truth = self._with_spacing(truth, truth_path)
        return on_grid(predicted, truth, (predicted_path, truth_path), trust_grid=remedy), truth

    def _mask(self, path: Path, threshold: float | None) -> Volume:
        mask = read_mask(path, threshold=threshold, remedy=_THRESHOLD)
        require_classes(mask.array[0], self.description.values, path, remedy=_THRESHOLD)
        return mask

    def _with_spacing(self, mask: Volume, path: Path) -> Volume:
        dims = len(mask.shape)
        if mask.unit == "mm":
            raise InputError(f"{path}: has a voxel size already, {by(mask.spacing)} mm. Leave the spacing out.")
        if len(self.spacing) not in (1, dims):
            raise InputError(f"{path}: is {dims}D, but the spacing has {len(self.spacing)} numbers.")
        sized = Volume.from_spacing(mask.array, list(self.spacing) * (dims // len(self.spacing)))
        return replace(sized, header=mask.header)
